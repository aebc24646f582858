"""Runs on the scheduler with each of the Worker's results. Optional: delete it if you need none."""

import drover


def exec(result: drover.Result) -> drover.Verdict:
    # result.json() reads a JSON result, and result.ok says whether the Worker succeeded.
    verdict = drover.Verdict().record({"text": result.text})
    if result.text == "fail":
        verdict.fail('the text is "fail"')
    return verdict
