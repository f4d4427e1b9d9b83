"""`eval` in the terminal."""

from faultscope.engine.perplexity import Evaluation
from faultscope.report.text import Lines, counted, headline, number


def evaluation_lines(result: Evaluation) -> Lines:
    if result.ppl is None:
        yield headline(f"{result.model}: its logits are not finite, so it has no perplexity", good=False)
    else:
        yield headline(f"{result.model}: perplexity {number(result.ppl, 5)} +- {number(result.ppl_error, 2)}")
    scored = f"{counted(result.tokens_scored, 'token')} scored in {counted(result.chunks, 'window')}"
    yield f"  {scored}, on {result.backend}"
    if result.base is None:
        return
    yield f"  against {result.base}: perplexity {number(result.ppl_base, 5)}"
    if result.ppl_ratio is not None:
        yield (
            f"  ratio {number(result.ppl_ratio, 5)} +- {number(result.ppl_ratio_error, 2)}, "
            f"KL {number(result.kl_mean)} nats, {result.top1_changed:,} top tokens changed"
        )
