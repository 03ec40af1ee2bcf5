"""The stand-in for the Activity API."""

from support.bare_client import DRIVER, MEMCPY, MEMSET, PEER_COPY, RUNTIME


def test_records_match_the_truth_in_no_useful_order(bare):
    outcome = bare("""
        gpu, tracer = Gpu(), Tracer(buffer_size=2048)
        for blocks in range(1, 41):
            gpu.launch("sampler_empty", blocks=blocks)
        gpu.launch("sampler_parent", MS, blocks=41)
        gpu.synchronize()
        result = tracer.flush()
    """)
    seen = [(r["start"], r["end"], r["blocks"], r["correlation"]) for r in outcome.result]
    keys = ("start_ns", "end_ns", "blocks_launched", "correlation_id")
    truth = [tuple(launch[key] for key in keys) for launch in outcome.launches]
    assert seen != truth
    assert sorted(seen) == truth
    assert len(outcome.events("child")) == 1


def test_transfers_are_traced_and_move_their_bytes(bare):
    code = """
        far = Gpu(1).allocate(64)
        gpu, tracer = Gpu(0), Tracer((MEMCPY, MEMSET, PEER_COPY))
        near, back = gpu.allocate(64), c.create_string_buffer(4)
        ok(cu.cuMemcpyHtoD(near, b"abcd", 4))
        ok(cu.cuMemsetD8(near, ord("x"), 2))
        ok(cu.cuMemcpyDtoD(far, near, 64))
        ok(cu.cuMemcpyDtoH(c.addressof(back), far, 3))
        records = sorted(tracer.flush(), key=lambda record: record["start"])
        result = back.value.decode(), [(record["kind"], record["bytes"]) for record in records]
    """
    expected = [[MEMCPY, 4], [MEMSET, 2], [PEER_COPY, 64], [MEMCPY, 3]]
    assert bare(code, devices=2).result == ["xxc", expected]


def test_api_records_carry_the_chosen_thread_id(bare):
    code = """
        gpu, tracer = Gpu(), Tracer((KERNEL, DRIVER, RUNTIME))
        def launch_record():
            gpu.launch("sampler_empty")
            records = tracer.flush()
            (launch,) = (record for record in records if "Launch" in record["name"])
            (kernel,) = (record for record in records if record["kind"] == KERNEL)
            assert kernel["correlation"] == launch["correlation"]
            return launch
        default = launch_record()
        cupti.cuptiSetThreadIdType(1), switch("runtime-launches")
        system = launch_record()
        result = [
            (default["kind"], default["name"], default["thread"] == threading.get_ident() % 2**32),
            (system["kind"], system["name"], system["thread"] == threading.get_native_id()),
        ]
    """
    expected = [[DRIVER, "cuLaunchKernel", True], [RUNTIME, "cudaLaunchKernel_v7000", True]]
    assert bare(code).result == expected


def test_flushing_does_not_wait_for_the_gpu(bare):
    code = """
        gpu = Gpu()
        too_early = cupti.cuptiActivityFlushAll(0)
        tracer = Tracer()
        gpu.launch("sampler_empty"), gpu.launch("sampler_spin", 60_000 * MS)
        time.sleep(0.001)
        result = too_early, tracer.flush(forced=False), sorted(r["end"] > 0 for r in tracer.flush())
    """
    assert bare(code).result == [7, [], [False, True]]


def test_the_periodic_flush_delivers_only_full_buffers(bare):
    code = """
        gpu, tracer = Gpu(), Tracer(buffer_size=216 * 4)
        cupti.cuptiActivityFlushPeriod(10)
        for _ in range(5):
            gpu.launch("sampler_empty")
        while len(tracer.records) < 4:
            time.sleep(0.01)
        time.sleep(0.05)
        result = len(tracer.records), len(tracer.flush())
    """
    assert bare(code).result == [4, 5]


def test_faults_spoil_the_records(bare):
    code = """
        gpu, result = Gpu(), {}
        def trace(tracer):
            start = time.time_ns()
            for _ in range(5):
                gpu.launch("sampler_empty")
            gpu.synchronize()
            records = tracer.flush()
            cupti.cuptiActivityDisable(KERNEL)
            return len(records), sum(r["start"] < start for r in records), tracer.dropped()
        for fault in ("dropped-records", "zero-stamps", "foreign-clock"):
            switch(fault)
            result[fault] = trace(Tracer())
            switch(fault + "=0")
        result["small buffer"] = trace(Tracer(buffer_size=64))
        switch("no-kernel-records-if-tracing-first")
        tracer, sampler = Tracer(), Sampler().arm()
        result["tracing first"] = trace(tracer)
        sampler.disable(), sampler.arm()
        result["sampling first"] = trace(Tracer())
        tracer = Tracer()
        switch("disable-finalizes"), sampler.disable()
        result["finalized"] = cupti.cuptiActivityFlushAll(1), code_of(sampler.enable)
    """
    assert bare(code).result == {
        "dropped-records": [3, 0, 2],
        "zero-stamps": [5, 2, 0],
        "foreign-clock": [5, 1, 0],
        "small buffer": [0, 0, 5],
        "tracing first": [0, 0, 0],
        "sampling first": [5, 0, 0],
        "finalized": [7, 15],
    }


def test_a_timestamp_callback_changes_the_clock_for_good(bare):
    code = """
        gpu = Gpu()
        ticks = c.CFUNCTYPE(c.c_uint64)(lambda: 2 * time.monotonic_ns())
        register = cupti.cuptiActivityRegisterTimestampCallback
        codes = [register(ticks), register(None)]
        tracer = Tracer()
        gpu.launch("sampler_spin", MS), gpu.synchronize()
        (kernel,) = tracer.flush()
        result = codes, round((kernel["end"] - kernel["start"]) / MS, 1), kernel["start"] < ticks()
    """
    assert bare(code).result == [[0, 1], 2, True]


def test_there_is_one_subscriber(bare):
    code = """
        first, second = c.c_void_p(), c.c_void_p()
        subscribe = lambda handle: cupti.cuptiSubscribe(c.byref(handle), None, None)
        result = [subscribe(first), subscribe(second), cupti.cuptiUnsubscribe(first)]
        switch("subscriber-taken")
        owner = c.create_string_buffer(64)
        params = struct.pack("NPPN", 32, 0, c.addressof(owner), 64)
        result.append(cupti.cuptiSubscribe_v2(c.byref(second), None, None, params))
        result.append(owner.value.decode())
    """
    assert bare(code).result == [0, 39, 0, 39, "Nsight Systems"]
