"""`eval` in the terminal."""

from faultscope.engine.metrics.perplexity import Evaluation
from faultscope.report.text import Lines, counted, headline, number


def evaluation_lines(result: Evaluation) -> Lines:
    if result.ppl is None:
        yield headline(f"{result.model}: its logits are not finite, so it has no perplexity", good=False)
    else:
        yield headline(f"{result.model}: perplexity {_with_error(result.ppl, result.ppl_error)}")
    scored = f"{counted(result.tokens_scored, 'token')} scored in {counted(result.chunks, 'window')}"
    yield f"  {scored}, on {result.backend}"
    if result.base is None:
        return
    if result.ppl_base is None:
        yield f"  against {result.base}: its logits are not finite, so nothing can be compared"
        return
    yield f"  against {result.base}: perplexity {number(result.ppl_base, 5)}"
    if result.ppl_ratio is not None:
        yield (
            f"  ratio {_with_error(result.ppl_ratio, result.ppl_ratio_error)}, "
            f"KL {number(result.kl_mean)} nats, {counted(result.top1_changed or 0, 'top token')} changed"
        )


def _with_error(value: float, error: float | None) -> str:
    return number(value, 5) if error is None else f"{number(value, 5)} +- {number(error, 2)}"
