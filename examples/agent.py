"""An agent that picks tools. Its prefix stays in the cache while a tool runs."""

import re
from pathlib import Path

import splitserve as sgl

SECTIONS = Path(__file__).with_name("handbook.txt").read_text().split("\n\n")[1:]
INSTRUCTIONS = """You answer questions on a ferry, step by step, with these tools.
look_up: gives the part of the handbook that has a word.
multiply: multiplies two whole numbers.
answer: ends the task.

Question: What do 3 single tickets on the East route cost?
Tool: look_up
Input: fares
Result: A single ticket costs 4 euros on the East route.
Tool: multiply
Input: 3 * 4
Result: 12
Tool: answer
Answer: They cost 12 euros.

"""


def look_up(word):
    """Return the first section of the handbook that has the word."""
    for section in SECTIONS:
        if word in section.lower():
            return section.strip()
    return "Nothing was found."


def multiply(product):
    """Evaluate text such as "3 * 4"."""
    left, right = map(int, re.findall(r"\d+", product))
    return str(left * right)


# Each tool's function, and a regex for its input.
TOOLS = {"look_up": (look_up, "[a-z]{3,12}"), "multiply": (multiply, r"[0-9]{1,4} \* [0-9]{1,4}")}


@sgl.function
def agent(s, question, max_steps=3):
    """Let the model call tools until it chooses to answer."""
    s += INSTRUCTIONS + f"Question: {question}\n"
    for _ in range(max_steps):
        s += "Tool: " + sgl.select("tool", [*TOOLS, "answer"]) + "\n"
        if s["tool"] == "answer":
            break
        tool, pattern = TOOLS[s["tool"]]
        s += "Input:" + sgl.gen("input", regex=f" {pattern}\n")
        s += f"Result: {tool(s['input'].strip())}\n"
    s += "Answer:" + sgl.gen("answer", max_tokens=24, stop="\n")


def main(backend):
    """Answer two questions at once."""
    questions = ["What do 4 bicycles cost?", "How heavy may my luggage be?"]
    rows = [{"question": question} for question in questions]
    states = agent.run_batch(rows, temperature=0, backend=backend)
    return [state["answer"].strip() for state in states]


if __name__ == "__main__":
    with sgl.Engine("HuggingFaceTB/SmolLM2-360M-Instruct") as engine:
        print(*main(engine), sep="\n")
