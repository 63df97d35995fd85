"""From the probes' results to the run's."""

from samebits_client import Outcome, Verdict
from samebits_client.v1 import gate_pb2 as pb

_EXIT_CODES = {pb.GATE_RESULT_MISMATCH: 1, pb.GATE_RESULT_BEYOND_THRESHOLDS: 1, pb.GATE_RESULT_INCONCLUSIVE: 2}

Conclusion = tuple["pb.GateResult.ValueType", str]


def exit_code(report: pb.GateReport) -> int:
    return _EXIT_CODES.get(report.result, 0)


def _of_stock(total: Verdict, limits: pb.Thresholds) -> Conclusion:
    equal = 1 - total.tokens_differing / total.tokens_compared
    gap = f"Stock SGLang, so the bits are not claimed to be equal: {equal:.2%} are, the largest difference is"
    gap += f" {total.max_nats:.3g} nats, and K3 is {total.k3:.3g}."
    if not limits.ListFields():
        return pb.GATE_RESULT_INCONCLUSIVE, f"{gap} To gate on that, give --min-equal, --max-nats or --max-k3."
    met = {
        "min_equal": equal >= limits.min_equal,
        "max_nats": total.max_nats <= limits.max_nats,
        "max_k3": total.k3 <= limits.max_k3,
    }
    if missed := [f"--{f.name.replace('_', '-')} {value:g}" for f, value in limits.ListFields() if not met[f.name]]:
        return pb.GATE_RESULT_BEYOND_THRESHOLDS, f"{gap} That misses {' and '.join(missed)}."
    return pb.GATE_RESULT_WITHIN_THRESHOLDS, gap


def conclude(report: pb.GateReport, total: Verdict, request: pb.GateRequest, head_only: bool) -> Conclusion:
    skipped = [probe.name for probe in report.probes if probe.status == pb.PROBE_STATUS_SKIPPED]
    stock = not report.HasField("fingerprint")
    if report.HasField("diagnosis"):
        return pb.GATE_RESULT_MISMATCH, f"This build is not safe to train against: {report.diagnosis.summary}."
    if total.outcome is Outcome.CANNOT_REPLAY:
        return pb.GATE_RESULT_INCONCLUSIVE, f"Nothing was judged: {total.reason}."
    if total.tokens_compared == total.greedy_tokens:
        return pb.GATE_RESULT_INCONCLUSIVE, "No logprob that counts as evidence was compared."
    if stock and (conclusion := _of_stock(total, request.thresholds))[0] != pb.GATE_RESULT_WITHIN_THRESHOLDS:
        return conclusion
    if request.strict and skipped:
        return pb.GATE_RESULT_INCONCLUSIVE, f"The run is strict, and these probes were skipped: {', '.join(skipped)}."
    if stock:
        return conclusion
    evidence = total.tokens_compared - total.greedy_tokens
    equal = f"All {evidence} logprobs have replay's bits, and all {total.draws_checked} draws its token"
    equal += f", and all {total.routes_compared} routes its experts" if total.routes_compared else ""
    if head_only:
        return pb.GATE_RESULT_HEAD_PARITY, f"{equal}, in the head alone."
    return pb.GATE_RESULT_PARITY, f"{equal}{f'; {len(skipped)} of the probes could not run' if skipped else ''}."
