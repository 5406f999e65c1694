"""Several questions on one document. The document is computed once."""

from pathlib import Path

import splitserve as sgl

QUESTIONS = [
    "How long does the North route take?",
    "What does a day pass cost?",
    "Which route carries cars?",
    "May dogs go into the cafe?",
    "How long is lost property kept?",
    "Where are the life jackets?",
]


@sgl.function
def ask(s, document, questions):
    """Answer each question in a branch of its own."""
    s += sgl.system("Answer from this document, in one sentence.\n\n" + document)
    forks = s.fork(len(questions))
    for fork, question in zip(forks, questions, strict=True):
        fork += sgl.user(question)
        fork += sgl.assistant(sgl.gen("answer", max_tokens=32, stop="\n"))
    forks.join()


def main(backend):
    """Return the answers about the handbook."""
    document = Path(__file__).with_name("handbook.txt").read_text()
    return ask.run(document, QUESTIONS, temperature=0, backend=backend)["answer"]


if __name__ == "__main__":
    with sgl.Engine("HuggingFaceTB/SmolLM2-360M-Instruct") as engine:
        print(*main(engine), sep="\n")
