"""Parts of the readers of Nsight Systems and nvprof databases."""
