"""The entry point of sampler's pytest plugin: its options, marker and fixtures.

pytest imports this in every project of the environment. So it lies outside `sampler`, a name that
many projects use for a module of their own, and imports it only for a run that uses the plugin.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from sampler.integrations.pytest_plugin.fixtures import GpuBenchmark, GpuRecord
    from sampler.integrations.pytest_plugin.running import Runner

MARKER = "gpu_limits"
FIXTURES = frozenset({"gpu_benchmark", "gpu_record"})
REPORT_ATTRIBUTE = "gpu_results"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("sampler", "GPU limits and baselines").addoption
    where = "gpu-baselines/NAME.json, or in NAME if that ends in .json"
    add("--gpu-save", metavar="NAME", help=f"store the passing tests' measurements in {where}")
    add("--gpu-compare", metavar="NAME", help="compare measurements with that baseline")
    add(
        "--gpu-compare-fail",
        metavar="PERCENT",
        help="fail a test whose GPU time is more than this above its baseline, such as 5%%",
    )
    add(
        "--gpu-require",
        action="store_true",
        help="fail instead of skipping where there is no GPU or its counters are refused",
    )
    add(
        "--gpu-keep",
        metavar="DIR",
        help="where to keep the recordings of failing tests (default: gpu-failures)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f'{MARKER}(**limits): hold the test\'s GPU work to limits, such as max_time="200us", '
        "max_kernels=1 or min_tensor_pct=60",
    )
    config.pluginmanager.register(_Trigger(config), "sampler-trigger")


def uses_plugin(item: pytest.Item) -> bool:
    return bool(item.get_closest_marker(MARKER)) or uses_fixture(item)


def uses_fixture(item: pytest.Item) -> bool:
    return not FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))


@pytest.fixture
def gpu_record(request: pytest.FixtureRequest) -> GpuRecord:
    """`with gpu_record(max_kernels=1) as rec:` records a block and holds it to limits."""
    from sampler.integrations.pytest_plugin.fixtures import GpuRecord

    return GpuRecord(_runner(request.config).begin(request.node))


@pytest.fixture
def gpu_benchmark(request: pytest.FixtureRequest) -> GpuBenchmark:
    """`gpu_benchmark(fn, args, max_time="200us")` runs `sampler.bench`, with limits per call."""
    from sampler.integrations.pytest_plugin.fixtures import GpuBenchmark

    return GpuBenchmark(_runner(request.config).begin(request.node))


class _Trigger:
    """Registers the parts of the plugin once something calls for them."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(tryfirst=True)  # so that bad options stop the run before workers start
    def pytest_sessionstart(self) -> None:
        option = self._config.option
        if (option.gpu_save, option.gpu_compare, option.gpu_compare_fail) != (None,) * 3:
            _reporter(self._config)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if any(map(uses_plugin, session.items)):
            _runner(self._config)

    @pytest.hookimpl(trylast=True)  # after the body
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        runner = _find(self._config, "runner")
        if item.get_closest_marker(MARKER) and not (runner and runner.knows(item)):
            pytest.fail(f"{MARKER} was added too late to measure. Mark the test itself.", False)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        results = getattr(report, REPORT_ATTRIBUTE, None)
        if results and not hasattr(self._config, "workerinput"):
            _reporter(self._config).add(results)


def _find(config: pytest.Config, part: str) -> Any:
    return config.pluginmanager.get_plugin(f"sampler-{part}")


def _runner(config: pytest.Config) -> Runner:
    from sampler.integrations.pytest_plugin.running import Runner

    if not _find(config, "runner"):
        config.pluginmanager.register(Runner(config), "sampler-runner")
    runner: Runner = _find(config, "runner")
    return runner


def _reporter(config: pytest.Config) -> Any:
    from sampler.integrations.pytest_plugin.reporting import Reporter

    if not _find(config, "reporter"):
        config.pluginmanager.register(Reporter(config), "sampler-reporter")
    return _find(config, "reporter")
