"""Plans branch into solutions, and the model rates each leaf. Every path is computed once."""

import splitserve as sgl

PROBLEM = """A ferry ticket costs 6 euros, and children pay half. A bicycle costs 2 euros. Two \
adults and three children travel, and the adults bring their bicycles. What do they pay in all?"""


def branch(s, width, request, name, max_tokens):
    """Add a request, and return `width` branches that each answer it."""
    s += sgl.user(request)
    forks = s.fork(width)
    forks += sgl.assistant(sgl.gen(name, max_tokens=max_tokens))
    return forks


@sgl.function
def solve(s, problem, width=2):
    """Return the plan and the solution that the model is surest of."""
    s += sgl.system("You solve arithmetic problems with care.")
    plans = branch(s, width, f"{problem}\nGive a short plan, without solving it.", "plan", 40)
    leaves = [
        leaf for plan in plans for leaf in branch(plan, width, "Carry it out.", "solution", 48)
    ]
    for leaf in leaves:
        leaf += sgl.user("Is that solution right? Say Yes or No.")
        leaf += sgl.assistant(sgl.select("right", ["Yes", "No"]))

    def confidence(leaf):
        yes, no = leaf.get_meta_info("right")["normalized_prompt_logprobs"]
        return yes - no

    best = max(leaves, key=confidence)
    return [best["plan"], best["solution"]]


def main(backend):
    """Solve the problem above."""
    return solve.run(PROBLEM, temperature=0.7, seed=1, backend=backend).ret_value


if __name__ == "__main__":
    with sgl.Engine("HuggingFaceTB/SmolLM2-360M-Instruct") as engine:
        print(*main(engine), sep="\n")
