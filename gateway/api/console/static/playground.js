// A chat with the served model, through /v1/chat/completions.

import { getJson, streamEvents } from "./api.js";
import { find, html, setText } from "./dom.js";
import { drawTrace } from "./trace.js";

const form = find("#chat");
const fields = form.elements;
const turns = find("#turns");
const status = find("#chat-status");

let messages = [];
let inFlight = null; // the AbortController of the reply that is streaming

export function startPlayground() {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (fields.message.value.trim() && !inFlight) {
      send(fields.message.value);
    }
  });
  fields.message.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      form.requestSubmit();
    }
  });
  fields.stop.addEventListener("click", () => {
    inFlight?.abort();
    fields.message.focus();
  });
  fields.clear.addEventListener("click", () => {
    inFlight?.abort();
    messages = [];
    fields.images.value = "";
    turns.replaceChildren();
    setText(status, "");
  });
  listModels();
}

/** Offer the model and its adapters. Without a key, sending a message shows what is wrong. */
export async function listModels() {
  const models = await getJson("v1/models").catch(() => ({ data: [{ id: "default" }] }));
  fields.model.replaceChildren(...models.data.map((model) => new Option(model.id)));
}

async function send(text) {
  const conversation = messages; // "New chat" may start another meanwhile.
  setBusy(new AbortController());
  const files = [...fields.images.files];
  const pictures = files.map((file) => html("img", { alt: file.name }));
  let question;
  const thought = html("p", { class: "thought" });
  const answer = html("p", { class: "answer" });
  const questionTurn = html("li", { class: "user" }, ...pictures, html("p", {}, text));
  const answerTurn = html("li", { class: "assistant" }, thought, answer);
  turns.append(questionTurn, answerTurn);
  fields.message.value = "";
  setText(status, "");
  try {
    const urls = await Promise.all(files.map(dataUrl));
    urls.forEach((url, index) => (pictures[index].src = url));
    question = userMessage(text, urls);
    let trace;
    for await (const event of streamEvents("v1/chat/completions", request(question), inFlight.signal)) {
      thought.append(event.choices[0]?.delta.reasoning_content ?? "");
      answer.append(event.choices[0]?.delta.content ?? "");
      trace = event.trace ?? trace;
      if (event.usage) {
        answerTurn.append(drawTrace(trace, event.usage));
      }
      turns.scrollTop = turns.scrollHeight;
    }
  } catch (error) {
    if (!inFlight.signal.aborted) {
      setText(status, `The request failed: ${error.message}`);
    }
    if (!answerTurn.textContent) {
      // Nothing came, so the message goes back to where it can be changed.
      questionTurn.remove();
      answerTurn.remove();
      fields.message.value ||= text;
      return;
    }
  } finally {
    setBusy(null);
  }
  fields.images.value = "";
  conversation.push(question, { role: "assistant", content: answer.textContent });
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function userMessage(text, imageUrls) {
  const images = imageUrls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: images.length ? [...images, { type: "text", text }] : text };
}

function request(question) {
  const number = (field) => (field.value ? Number(field.value) : null);
  return {
    model: fields.model.value || "default",
    messages: [...messages, question],
    temperature: number(fields.temperature),
    max_tokens: number(fields.limit),
    stream: true,
    stream_options: { include_usage: true },
  };
}

function setBusy(controller) {
  inFlight = controller;
  fields.stop.disabled = !controller;
  // A disabled button would lose the keyboard's focus.
  fields.send.ariaDisabled = String(Boolean(controller));
  turns.ariaBusy = String(Boolean(controller));
}
