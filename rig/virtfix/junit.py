"""Results as JUnit XML: a suite for each scenario, and a test for each claim or comparison."""

import re
from pathlib import Path

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from virtfix.results import Results, ScenarioResult, Verdict

FILE_NAME = "junit.xml"
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def test(suite: str, name: str, verdict: Verdict, detail: str) -> TestCase:
    """JUnit has no `inconclusive`. Skipped is the nearest that is neither a pass nor a failure."""
    case = TestCase(_NOT_XML.sub("?", name), classname=_NOT_XML.sub("?", suite))
    detail = _NOT_XML.sub("?", detail)
    outcomes = {Verdict.FAIL: Failure, Verdict.ERROR: Error, Verdict.INCONCLUSIVE: Skipped}
    if verdict in outcomes:
        case.result = [outcomes[verdict](detail)]
    else:
        case.system_out = detail
    return case


def _suite(result: ScenarioResult) -> TestSuite:
    suite = TestSuite(result.name)
    for claim in result.claims:
        name = f"{claim.variant}, {claim.case}: {claim.metric} {claim.claim}"
        suite.add_testcase(test(result.name, name, claim.verdict, f"measured {claim.value}"))
    for each in result.comparisons:
        detail = (
            f"{each.change}: ratio {each.ratio}, from {each.low} to {each.high}. {each.note or ''}"
        )
        name = f"{each.new}, {each.case}: {each.metric}"
        suite.add_testcase(test(result.name, name, each.change.verdict, detail))
    if result.reason:
        suite.add_testcase(test(result.name, "run", result.verdict, result.reason))
    return suite


def write(results: Results, folder: Path) -> None:
    document = JUnitXml("virtfix")
    for scenario in results.scenarios:
        document.add_testsuite(_suite(scenario))
    document.update_statistics()
    document.write(str(folder / FILE_NAME), pretty=True)
