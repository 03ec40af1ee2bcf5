"""Each variant, and each remaining fault, does what the README says and only when selected."""

import pytest

# name: (an expression for a fresh session `s`, its value without the switch, its value with it)
CASES = {
    "early-decode": ("[code_of(s.decode) for _ in range(3)]", [0, 0, 0], [999, 13, 0]),
    "stop-reason-other": ("s.stop() or s.decode() and s.stop_reason", 2, 0),
    "stop-reason-end": ("s.decode() and s.stop_reason", 0, 2),
    "zero-first-sample": ("s.decode()[0][0] == 0", False, True),
    "foreign-first-sample": ("s.decode()[0][0] == 74e12", False, True),
    "empty-last-sample": ("s.stop() or lengths(s.decode())[-1] == 0", False, True),
    "merged-samples": ("time.sleep(0.3) or max(lengths(s.finish())) > 300_000", False, True),
    "sys-clock": ("cycle_interval_us(s)", 200, 138),
    "quiet-dram": ("float(f'{idle_dram_pct(s):.1g}')", 0.3, 0.0002),
    "even-samples": ("set(lengths(s.finish())) == {200_000}", False, True),
    "stretched-samples": ("min(lengths(s.finish())) > 400_000", False, True),
    "tail-sample": ("s.disable() or s.arm(interval=10**10).stop() or len(s.decode())", 0, 1),
    "other-process": ("time.sleep(0.01) or max(row[2] for row in s.finish()) > 99", False, True),
    "monotonic-clock": ("s.finish()[0][0] < time.time_ns() / 2", False, True),
    "no-reconfigure": ("s.stop() or s.configure() or s.start() or code_of(s.decode)", 0, 999),
    "needs-context": ("cu.cuCtxSetCurrent(0) and code_of(s.decode)", 0, 3),
    "newest-sizes-only": ("code_of(Sampler)", 0, 1),
    "old-driver": ("code_of(initialize)", 0, 15),
    "mig": ("code_of(s.availability)", 26, 43),
    "overflow-unknown-error": ("overflow(s)", 8, 999),
    "initialize-disables-tracing": ("records_after(initialize)", 1, 0),
    "no-kernel-records": ("records_after(lambda: None)", 1, 0),
    "no-kernel-records-if-sampling-first": ("records_after(lambda: None)", 1, 0),
    "timestamp-ignores-callback": ("timestamp_in_ticks() > time.time_ns() / 2", False, True),
}

HARNESS = """
gpu, result = Gpu(), {}

def lengths(rows):
    return [row[1] - row[0] for row in rows]

def cycle_interval_us(s):
    s.stop(), s.configure(interval=168_000, trigger=CYCLE_TRIGGER), s.start(), time.sleep(0.002)
    return lengths(s.decode())[1] // 1000

def idle_dram_pct(s):
    s.disable()
    dram = Sampler(["dram__bytes" + PERCENT]).arm()
    rows = dram.finish()
    s.arm()
    return rows[0][2]

def overflow(s):
    switch("overflow"), gpu.launch("sampler_empty")
    return code_of(s.decode)

def records_after(action):
    tracer = Tracer()
    action(), gpu.launch("sampler_empty"), gpu.synchronize()
    cupti.cuptiActivityDisable(KERNEL)
    return len(tracer.flush())

def timestamp_in_ticks():
    stamp = c.c_uint64()
    switch("tick-clock"), cupti.cuptiGetTimestamp(c.byref(stamp)), switch("tick-clock=0")
    return stamp.value

def observe(name, expression, selected):
    s = Sampler()
    if selected and name.endswith(("-samples", "first-sample")):
        switch(name)  # these act from Start
    s.arm()
    if selected:
        switch(name)
    value = eval(expression, globals() | {"s": s})
    switch(name + "=0"), cu.cuCtxSetCurrent(gpu.context)
    if ".finish" not in expression:
        s.disable()
    return value

for name, (expression, *_) in CASES.items():
    result[name] = [observe(name, expression, selected) for selected in (False, True)]
"""


def test_each_switch_changes_what_it_should(bare):
    outcome = bare(f"CASES = {CASES}\n{HARNESS}", cupti="13.2")
    assert outcome.result == {name: list(values) for name, (_, *values) in CASES.items()}


@pytest.mark.parametrize(("faults", "merged"), [([], True), (["keep-latest-gap"], False)])
def test_keep_latest_overwrites_the_oldest_samples(bare, faults, merged):
    code = """
        Gpu()
        sampler = Sampler().arm(buffer=5 * 4608, keep_latest=1)
        end = sampler.decode()[-1][1]
        time.sleep(0.02)
        asked_at = time.time_ns()
        rows = sampler.decode()
        time.sleep(0.02)
        sampler.stop()
        fresh = len(rows) <= 5 and rows[0][1] > asked_at - 2 * MS
        result = fresh, rows[0][0] == end, code_of(sampler.decode)
    """
    assert bare(code, faults=faults).result == [True, merged, 999]


def test_exclusive_mode_keeps_a_second_process_out(bare):
    code = """
        ok(cu.cuInit(0))
        result = [attribute("COMPUTE_MODE", 0)]
        switch("exclusive-mode"), switch("other-process")
        result += [attribute("COMPUTE_MODE", 0), int(cu.cuDevicePrimaryCtxRetain(0)[0])]
        switch("other-process=0")
        result.append(int(cu.cuDevicePrimaryCtxRetain(0)[0]))
    """
    assert bare(code).result == [0, 3, 46, 0]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("under-ncu", [39, "Nsight Compute", 39, 39, False]),
        ("after-torch-profiler", [39, "CUPTI for <not provided>", 0, 0, True]),
    ],
)
def test_another_profiler_leaves_its_marks(bare, fault, expected):
    code = """
        Gpu()
        owner, number = c.create_string_buffer(64), c.c_uint64()
        params = struct.pack("NPPN", 32, 0, c.addressof(owner), 64)
        result = [cupti.cuptiSubscribe_v2(c.byref(number), None, None, params)]
        result += [owner.value.decode(), code_of(initialize)]
        result.append(cupti.cuptiGetThreadIdType(c.byref(number)))
        cupti.cuptiGetTimestamp(c.byref(number))
        result.append(number.value < time.time_ns() / 2)
    """
    assert bare(code, faults=fault).result == expected


def test_slow_evaluation_takes_its_time(bare):
    code = """
        Gpu()
        sampler = Sampler().arm(interval=MS)
        time.sleep(0.005)
        start = time.monotonic()
        samples = len(sampler.decode())
        result = (time.monotonic() - start) / samples
    """
    assert bare(code, faults=["slow-evaluation=10000"]).result > 0.009


@pytest.mark.parametrize(
    ("fault", "probe"),
    [
        ("no-nvperf", "mapped_cupti()[0].with_name('libnvperf_host.so').exists()"),
        ("no-nvml", "hasattr(cupti, 'nvmlInit_v2')"),
    ],
)
def test_a_library_can_be_absent(bare, fault, probe):
    assert [bare(f"result = {probe}", faults=f).result for f in ([], [fault])] == [True, False]


def test_h100_costs_take_time_and_memory(bare):
    code = """
        Gpu()
        def resident():
            return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        def ms(step, **options):
            start = time.monotonic()
            step(**options)
            return 1e3 * (time.monotonic() - start)
        s, before = Sampler(), resident()
        times = [ms(s.enable), ms(s.configure, buffer=64 << 20)]
        grown = resident() - before
        s.image = c.create_string_buffer(s.image_size(2000))
        times += [ms(step) for step in (s.reset_image, s.start, s.stop)]
        s.reset_image = lambda: None
        result = grown, [*times, ms(s.decode), ms(s.disable)]
    """
    grown, times = bare(code, faults="h100-costs").result
    least = [75, 38, 15, 0.55, 1.7, 1, 39]
    assert [min(pair) for pair in zip(times, least, strict=True)] == least
    assert grown > 60 << 20 > bare(code).result[0]
