// Shows /status, once a second.

import { call, useKey } from "./server.js";

const { version, state, login, key, workers, models, tenants, refusals, model } = Object.fromEntries(
  [...document.querySelectorAll("[id]")].map((node) => [node.id, node]),
);
const main = document.querySelector("main");

const CAUSES = {
  room: "for room on a worker",
  worker: "for a worker that can run them",
  max_running: "at its max_running",
  tokens_per_minute: "at its tokens_per_minute",
};

// Strings among the children become text, never markup.
function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

// Nodes that have not changed stay, so that their text can be selected.
function fill(parent, nodes) {
  nodes.forEach((node, index) => {
    const old = parent.children[index];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.children.length > nodes.length) parent.lastElementChild.remove();
}

function table(body, rows) {
  const row = (cells) => element("tr", "", ...cells.map((cell) => element("td", "", ...[cell].flat())));
  fill(body, (rows.length ? rows : [[element("span", "quiet", "None")]]).map(row));
}

const size = (bytes) => (bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(2)} GiB`);
const number = (count) => count.toLocaleString("en");

function ago(seconds) {
  const [unit, length] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, length]) => seconds >= length) ?? ["s", 1];
  return `${Math.floor(seconds / length)} ${unit} ago`;
}

function bar(memory) {
  const part = (name, side, bytes) => {
    const node = element("div", name);
    node.style[side] = `${Math.min(100, (100 * Math.max(0, bytes)) / memory.limit_bytes).toFixed(2)}%`;
    return node;
  };
  return element(
    "div",
    "bar",
    part("weights", "width", memory.weights_bytes),
    part("cache", "width", memory.kv_cache_bytes),
    part("other", "width", memory.used_bytes - memory.weights_bytes - memory.kv_cache_bytes),
    part("line", "left", memory.planned_peak_bytes),
  );
}

function showWorker(worker) {
  const { memory, kv_cache_tokens: cache, kv_cache_available_tokens: available } = worker;
  const name = element("b", "", [`Worker ${worker.name}`, worker.device, worker.model].filter(Boolean).join(" · "));
  const used = memory ? `${size(memory.used_bytes)} of ${size(memory.limit_bytes)}` : "";
  const facts = memory && [
    `${worker.requests_running} running`,
    `KV cache ${number(worker.kv_cache_used_tokens)} of ${number(cache)} tokens`,
    `peak ${size(memory.peak_bytes)}, planned ${size(memory.planned_peak_bytes)}`,
    `${worker.preemptions} preemptions`,
    `${worker.oom_recoveries} recoveries`,
  ];
  const troubles = [
    worker.draining ? "Draining" : !worker.ready && `Not ready: ${worker.problem}`,
    available < cache && `Another process leaves room for ${number(available)} tokens`,
    worker.offloaded_layers && `${worker.offloaded_layers} of ${worker.layers} layers run on the CPU`,
  ];
  return element(
    "div",
    "worker",
    element("p", "", name, element("span", "", used)),
    ...(memory ? [bar(memory), element("p", "quiet", facts.join(" · "))] : []),
    ...troubles.filter(Boolean).map((trouble) => element("p", "trouble", trouble)),
  );
}

function show(status) {
  version.textContent = status.version;
  say(status.ready ? "Ready" : status.draining ? "Draining" : "No worker is ready", !status.ready);
  fill(workers, status.workers.map(showWorker));
  table(models, status.models.map((one) => [one.name, one.workers_ready, one.requests_running, one.requests_waiting]));
  const waits = ({ waiting }) => waiting.filter((wait) => wait.requests).map((wait) => `${wait.requests} ${CAUSES[wait.cause]}`);
  table(tenants, status.tenants.map((one) => [one.name, one.requests_running, waits(one).join(", ") || 0]));
  const reason = (one) => [one.reason, element("p", "quiet", one.message)];
  table(refusals, status.refusals.map((one) => [reason(one), number(one.count), ago(one.seconds_ago)]));
  fill(model, status.models.map(({ name }) => new Option(name, name)));
}

function say(text, isTrouble) {
  if (state.textContent !== text) state.textContent = text;
  state.classList.toggle("trouble", isTrouble);
}

async function refresh() {
  try {
    show(await (await call("status", { signal: AbortSignal.timeout(5000) })).json());
    main.hidden = false;
  } catch (error) {
    // Each try without a key would count as a refusal, so it waits for one.
    if (error.status === 401) {
      say(key.value ? "That key is not known" : "This server needs an API key", true);
      [main.hidden, login.hidden] = [true, false];
      return key.select();
    }
    say(`No answer: ${error.message}`, true);
  }
  setTimeout(refresh, 1000);
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(key.value);
  login.hidden = true;
  refresh();
});
refresh();
