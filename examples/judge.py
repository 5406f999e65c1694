"""A judge that looks at a text from several sides at once, and merges what it finds."""

from pathlib import Path

import splitserve as sgl

SIDES = "clarity", "completeness", "tone"


@sgl.function
def judge(s, text):
    """Judge each side in a branch, and then sum up and grade the text."""
    s += sgl.system("You review texts for the public. This is the text.\n\n" + text)
    forks = s.fork(len(SIDES))
    forks += [sgl.user(f"Judge its {side} in one sentence.") for side in SIDES]
    forks += sgl.assistant(sgl.gen("finding", max_tokens=32, stop="\n"))
    forks.join()
    findings = (f"On {side}: {finding}" for side, finding in zip(SIDES, s["finding"], strict=True))
    s += sgl.user("\n".join(findings) + "\nSum up these findings.")
    s += sgl.assistant(sgl.gen("summary", max_tokens=40, stop="\n"))
    s += sgl.user("Grade the text from A to D.")
    s += sgl.assistant("Grade: " + sgl.select("grade", ["A", "B", "C", "D"]))


def main(backend):
    """Return the summary and the grade of the handbook."""
    text = Path(__file__).with_name("handbook.txt").read_text()
    state = judge.run(text, temperature=0, backend=backend)
    return [state["summary"], state["grade"]]


if __name__ == "__main__":
    with sgl.Engine("HuggingFaceTB/SmolLM2-360M-Instruct") as engine:
        print(*main(engine), sep="\n")
