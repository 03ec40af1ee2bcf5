"""The hooks around each test, in the process that runs it."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_gpu_sampler import MARKER, REPORT_ATTRIBUTE, uses_fixture, uses_plugin
from sampler.capture import libraries
from sampler.errors import LimitError, UsageError
from sampler.integrations.pytest_plugin import demands, fixtures
from sampler.integrations.pytest_plugin.case import Case, marker_arguments
from sampler.integrations.pytest_plugin.settings import settings_of
from sampler.integrations.pytest_plugin.turns import Turns

_CASE = pytest.StashKey[Case]()
Wrapper = Generator[None, None, None]


class Runner:
    def __init__(self, config: pytest.Config) -> None:
        self._settings = settings_of(config)
        self._turns = Turns.of(config)
        config.add_cleanup(self._turns.close)

    def begin(self, item: pytest.Item) -> Case:
        """The test's case, with its markers as they are now."""
        __tracebackhide__ = True
        try:
            marked = marker_arguments(item, MARKER)
            demands.parse(marked, demands.RECORD_OPTIONS)
        except UsageError as error:
            raise pytest.fail.Exception(f"{MARKER}: {error}", pytrace=False) from None
        case = item.stash.setdefault(_CASE, Case(item, marked, self._settings, self._turns))
        case.marked = marked
        return case

    def knows(self, item: pytest.Item) -> bool:
        return _CASE in item.stash

    @pytest.hookimpl(specname="pytest_runtest_setup")
    def pytest_runtest_setup_early(self, item: pytest.Item) -> None:
        """After skip markers and before fixtures. A bad limit fails even where there is no GPU."""
        if uses_plugin(item):
            case = self.begin(item)
            if libraries.driver_release() is None:
                fixtures.require_gpu(case)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Wrapper:
        """CUDA starts only after the fixtures, which may set CUDA_VISIBLE_DEVICES."""
        __tracebackhide__ = True
        try:
            with self._turns.beside_others():
                yield
        except Exception:
            if _CASE in item.stash:  # a fixture may have failed for want of a GPU
                fixtures.require_gpu(item.stash[_CASE])
            raise
        if uses_plugin(item):
            fixtures.require_gpu(self.begin(item))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Wrapper:
        __tracebackhide__ = True
        is_marked = item.get_closest_marker(MARKER) is not None
        with self._turns.beside_others():
            if is_marked and not uses_fixture(item):
                case = item.stash[_CASE]
                wanted = demands.parse(case.marked, demands.RECORD_OPTIONS)
                case.unentered += 1
                with fixtures.Block(case, wanted, None, fixtures.FINEST_FOR_BODY_NS):
                    yield
            else:
                yield
        if _CASE in item.stash:
            case = item.stash[_CASE]
            if case.unentered or (item.get_closest_marker(MARKER) and not case.measured):
                raise LimitError(
                    "Nothing was measured, so the limits were not checked. Call "
                    "gpu_benchmark(fn), or put the work under `with gpu_record():`."
                )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Wrapper:
        __tracebackhide__ = True
        with self._turns.beside_others():
            yield

    @pytest.hookimpl(wrapper=True, trylast=True)  # innermost, so that xfail sees a skip as one
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        case = item.stash.get(_CASE, None)
        if case is None:
            return report
        if report.failed:
            case.failed = True
            if call.excinfo and call.excinfo.value is case.own_error and not uses_fixture(item):
                report.longrepr = str(call.excinfo.value)  # no line of the test is to blame
            if lines := case.keep_recordings():
                report.sections.append(("GPU recording", "\n".join(lines)))
            report.user_properties = list(item.user_properties)
        elif report.passed and call.when == "call" and case.unchecked:
            path, line, _ = item.reportinfo()
            report.outcome = "skipped"
            report.longrepr = (str(path), (line or 0) + 1, f"Skipped: {case.unchecked}")
        if call.when == "teardown":
            setattr(report, REPORT_ATTRIBUTE, case.results())
            del item.stash[_CASE]
        return report
