// The box that tries a prompt, through OpenAI's API.

import { call, events } from "./server.js";

const form = document.getElementById("try");
const { prompt, model, tokens, raw, send, stop } = form.elements;
const [answer, ending] = ["answer", "ending"].map((id) => document.getElementById(id));

async function generate(signal) {
  const [path, input] = raw.checked
    ? ["v1/completions", { prompt: prompt.value }]
    : ["v1/chat/completions", { messages: [{ role: "user", content: prompt.value }] }];
  const settings = { model: model.value, max_tokens: tokens.valueAsNumber, stream_options: { include_usage: true } };
  const started = performance.now();
  let usage, reason;
  for await (const event of events(await call(path, { body: { ...input, ...settings, stream: true }, signal }))) {
    if (event.error) throw new Error(event.error.message);
    const [choice] = event.choices;
    answer.append(choice?.text ?? choice?.delta?.content ?? "");
    [usage, reason] = [event.usage ?? usage, choice?.finish_reason ?? reason];
  }
  const seconds = ((performance.now() - started) / 1000).toFixed(1);
  const cut = reason === "length" ? ", cut off at the limit" : "";
  return `${usage.prompt_tokens} tokens in and ${usage.completion_tokens} out, in ${seconds} s${cut}`;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (send.hidden) return;
  const running = new AbortController();
  stop.onclick = () => running.abort();
  [send.hidden, stop.hidden, answer.textContent, ending.textContent, ending.className] = [true, false, "", "", "quiet"];
  try {
    ending.textContent = await generate(running.signal);
  } catch (error) {
    [ending.textContent, ending.className] = running.signal.aborted ? ["Stopped", "quiet"] : [error.message, "trouble"];
  }
  [send.hidden, stop.hidden] = [false, true];
});
