// The box that tries a prompt, through OpenAI's API.

import { call, events } from "./server.js";

const form = document.getElementById("try");
const { prompt, model, tokens, raw, send, stop } = form.elements;
const [answer, ending] = ["answer", "ending"].map((id) => document.getElementById(id));
const [thinking, thought] = ["thinking", "thought"].map((id) => document.getElementById(id));

async function generate(signal) {
  const [path, input] = raw.checked
    ? ["v1/completions", { prompt: prompt.value }]
    : ["v1/chat/completions", { messages: [{ role: "user", content: prompt.value }] }];
  const body = {
    ...input,
    model: model.value,
    max_tokens: tokens.valueAsNumber,
    stream_options: { include_usage: true },
    stream: true,
  };
  const started = performance.now();
  const response = await call(path, { body, signal });
  let usage;
  let reason;
  for await (const event of events(response)) {
    if (event.error) throw new Error(event.error.message);
    const [choice] = event.choices;
    if (choice?.delta?.reasoning_content) {
      thinking.hidden = false;
      thought.append(choice.delta.reasoning_content);
    }
    answer.append(choice?.text ?? choice?.delta?.content ?? "");
    usage = event.usage ?? usage;
    reason = choice?.finish_reason ?? reason;
  }
  const seconds = ((performance.now() - started) / 1000).toFixed(1);
  let cut = "";
  if (reason === "length") {
    const hasAllTokens = usage.completion_tokens >= body.max_tokens;
    cut = hasAllTokens ? ", cut off at Most tokens" : ", cut off because the context is full";
  }
  const counts = `${usage.prompt_tokens} tokens in and ${usage.completion_tokens} out`;
  return `${counts}, in ${seconds} s${cut}`;
}

// Both buttons keep their places and can keep the focus, so a second click or key does nothing.
function showRunning(isRunning) {
  send.ariaDisabled = isRunning;
  stop.ariaDisabled = !isRunning;
}

function showEnding(text, className) {
  ending.textContent = text;
  ending.className = className;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (send.ariaDisabled === "true") return;
  const running = new AbortController();
  stop.onclick = () => running.abort();
  showRunning(true);
  thinking.hidden = true;
  thought.textContent = "";
  answer.textContent = "";
  showEnding("", "quiet");
  try {
    showEnding(await generate(running.signal), "quiet");
  } catch (error) {
    if (running.signal.aborted) showEnding("Stopped", "quiet");
    else showEnding(error.message, "trouble");
  }
  showRunning(false);
});
