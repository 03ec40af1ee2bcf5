"""The stand-ins for the driver and NVML."""

import pytest


def test_calls_out_of_order_or_on_stale_handles_are_refused(bare):
    code = """
        result = [cu.cuDeviceGetCount()[0], cu.cuInit(0)[0], cu.cuMemAlloc(16)[0]]
        gpu = Gpu()
        stream = ok(cu.cuStreamCreate(0))
        cu.cuStreamDestroy(stream)
        result += [
            cu.cuDeviceGet(1)[0],
            gpu.launch("sampler_empty", stream=stream),
            gpu.launch("sampler_empty", blocks=0),
            cu.cuModuleGetFunction(gpu.module, b"absent")[0],
            cu.cuModuleLoadData(b"not PTX\\0")[0],
            cu.cuMemAlloc(1 << 40)[0],
            cu.cuMemsetD8(gpu.allocate(16), 0, 17)[0],
            gpu.launch("sampler_read", gpu.allocate(16), 32, 0),
            gpu.synchronize(),
            cu.cuDevicePrimaryCtxRelease(0)[0],
            gpu.synchronize(),
            cu.cuDevicePrimaryCtxRelease(0)[0],
        ]
    """
    assert bare(code).result == [3, 0, 201, 101, 400, 1, 500, 218, 2, 1, 0, 700, 0, 709, 201]


def test_launches_are_asynchronous_and_only_the_legacy_stream_serialises(bare):
    outcome = bare("""
        gpu = Gpu()
        one, two, free = (ok(cu.cuStreamCreate(flags)) for flags in (0, 0, 1))
        before, after = (ok(cu.cuEventCreate(0)) for _ in range(2))
        cu.cuEventRecord(before, one)
        for stream in (one, two, 0, free):
            gpu.launch("sampler_spin", 200 * MS, stream=stream)
        cu.cuEventRecord(after, 0)
        early = cu.cuEventElapsedTime(before, after)[0]
        gpu.synchronize()
        result = early, time.time_ns(), ok(cu.cuEventElapsedTime(before, after))
    """)
    early, synchronized_at, elapsed_ms = outcome.result
    one, two, legacy, free = outcome.events("launch")
    assert early == 600
    assert max(two["start_ns"], free["start_ns"]) < one["end_ns"]
    assert two["end_ns"] < legacy["start_ns"] < legacy["end_ns"] <= synchronized_at
    assert elapsed_ms >= 400


def test_overlapping_copies_share_the_bandwidth_and_l2_keeps_what_fits(bare):
    outcome = bare("""
        gpu = Gpu()
        huge, small = gpu.allocate(30 << 30), gpu.allocate(1 << 20)
        gate = ok(cu.cuStreamCreate(0))
        gpu.launch("sampler_spin", 200 * MS)
        for stream in (gate, ok(cu.cuStreamCreate(0))):
            gpu.launch("sampler_read", huge, 30 << 30, 0, stream=stream)
        gpu.launch("sampler_read", small, 1 << 20, 0)
        gpu.launch("sampler_read", small, 1 << 20, 0)
        cu.cuMemsetD8(huge, 0, 1 << 27)
        gpu.launch("sampler_read", small, 1 << 20, 0)
    """)
    _, first, second, *small = outcome.events("launch")
    assert second["start_ns"] < first["end_ns"]
    assert second["duration_ns"] > 1.8 * first["duration_ns"]
    assert [launch["dram_read_bytes"] for launch in small] == [1 << 20, 0, 1 << 20]


def test_capture_is_invalidated_as_documented(bare):
    code = """
        gpu = Gpu()
        modes = cu.CUstreamCaptureMode
        def attempt(action, flags=0, mode=modes.CU_STREAM_CAPTURE_MODE_GLOBAL):
            stream = ok(cu.cuStreamCreate(flags))
            ok(cu.cuStreamBeginCapture(stream, mode))
            return [action(stream)[0], cu.cuStreamEndCapture(stream)[0]]
        relaxed = modes.CU_STREAM_CAPTURE_MODE_RELAXED
        result = [
            attempt(lambda _: cu.cuCtxSynchronize(), flags=1, mode=relaxed),
            attempt(cu.cuStreamSynchronize),
            attempt(lambda _: cu.cuMemAlloc(16)),
            attempt(lambda _: cu.cuMemAlloc(16), mode=relaxed),
            attempt(lambda _: [gpu.launch("sampler_empty")]),
            attempt(lambda _: cu.cuStreamIsCapturing(0)),
            attempt(lambda _: cu.cuStreamIsCapturing(0), flags=1),
        ]
        cu.cuThreadExchangeStreamCaptureMode(relaxed)
        result.append(attempt(lambda _: cu.cuMemAlloc(16)))
    """
    spoilt = [900, 901]
    expected = [spoilt, spoilt, spoilt, [0, 0], [906, 901], [906, 0], [0, 0], [0, 0]]
    assert bare(code).result == expected


def test_a_graph_runs_its_branches_side_by_side_under_one_correlation_id(bare):
    outcome = bare("""
        gpu = Gpu()
        main, side = (ok(cu.cuStreamCreate(1)) for _ in range(2))
        fork, join = (ok(cu.cuEventCreate(0)) for _ in range(2))
        cu.cuStreamBeginCapture(main, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        cu.cuEventRecord(fork, main), cu.cuStreamWaitEvent(side, fork, 0)
        for stream in (main, side):
            gpu.launch("sampler_spin", 100 * MS, stream=stream)
        cu.cuEventRecord(join, side), cu.cuStreamWaitEvent(main, join, 0)
        gpu.launch("sampler_empty", stream=main)
        graph = ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(main)), 0))
        tracer = Tracer()
        ok(cu.cuGraphLaunch(graph, main))
        gpu.synchronize()
        result = tracer.flush()
    """)
    left, right, last = outcome.launches
    assert right["start_ns"] < left["end_ns"] <= right["end_ns"] < last["start_ns"]
    assert [(r["graph"], r["correlation"]) for r in outcome.result] == 3 * [
        (last["graph_id"], last["correlation_id"])
    ]
    assert last["graph_id"] > 0


def test_cuda_follows_visible_devices_and_nvml_does_not(bare):
    code = """
        import pynvml, uuid
        Gpu(0)
        pynvml.nvmlInit()
        identity = uuid.UUID(bytes=ok(cu.cuDeviceGetUuid(0)).bytes)
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{identity}")
        result = [
            ok(cu.cuDeviceGetCount()),
            ok(cu.cuDeviceGetName(64, 0)).split(b"\\0")[0].decode(),
            pynvml.nvmlDeviceGetCount(),
            pynvml.nvmlDeviceGetIndex(handle),
            [p.pid == os.getpid() for p in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)],
        ]
    """
    outcome = bare(code, chip="GH100,GA100,TU104", env={"CUDA_VISIBLE_DEVICES": "2,0,7,1"})
    assert outcome.result == [2, "Simulated T4", 3, 2, [True]]
    assert outcome.context_devices == {0}


def test_nvml_shows_the_faults(bare):
    code = """
        import pynvml as n
        n.nvmlInit()
        h = n.nvmlDeviceGetHandleByIndex(0)
        def read():
            clock = n.nvmlDeviceGetClockInfo(h, n.NVML_CLOCK_SM)
            others = len(n.nvmlDeviceGetComputeRunningProcesses(h))
            return clock, n.nvmlDeviceGetCurrentClocksEventReasons(h), others
        result = [read()]
        switch("throttle=0.5"), switch("other-process")
        result.append(read())
        switch("nvml-partial")
        result.append(n.nvmlDeviceGetFieldValues(h, [n.NVML_FI_DEV_POWER_INSTANT])[0].nvmlReturn)
    """
    assert bare(code).result == [[1980, 1, 0], [990, 4, 1], 3]


@pytest.mark.parametrize(("fault", "code"), [("no-device", 100), ("stub-driver", 34)])
def test_initialisation_can_fail(bare, fault, code):
    assert bare("result = cu.cuInit(0)[0]", faults=[fault]).result == code


def test_a_scenario_describes_a_kernel_by_its_arguments_and_grid(bare):
    scenario = "custom ns=1000*blocks+arg0 dram_read_bytes=4*arg0 tensor=0.5 child_ns=7e4  # note"
    outcome = bare("Gpu().launch('custom', 5000, blocks=200)", scenario=scenario)
    (launch,), (child,) = outcome.launches, outcome.events("child")
    assert (launch["duration_ns"], launch["dram_read_bytes"]) == (205_000, 20_000)
    assert launch["tensor_pct"] == pytest.approx(50)
    assert child["duration_ns"] == 70_000


def test_a_misspelt_scenario_is_refused(bare):
    outcome = bare("Gpu().launch('custom', 1)", scenario="custom nss=1", check=False)
    assert (outcome.returncode, outcome.stderr) == (
        125,
        "simulator: scenario: cannot read 'nss=1'\n",
    )


def test_long_kernels_that_overlap_keep_their_exact_length(bare):
    outcome = bare("""
        gpu = Gpu()
        for _ in range(10):
            gpu.launch("sampler_spin", 500 * MS, stream=ok(cu.cuStreamCreate(1)))
    """)
    assert [launch["duration_ns"] for launch in outcome.launches] == 10 * [500_000_000]
