// A kernel that launches a 20 ms child. The program's own launch takes a few microseconds.
__global__ void child(unsigned long long ns) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (now - start < ns);
}

__global__ void parent(int blocks) { child<<<blocks, 32>>>(20'000'000); }

extern "C" int launch_nested(int blocks) {
  parent<<<1, 1>>>(blocks);
  return cudaDeviceSynchronize();
}
