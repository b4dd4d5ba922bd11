// Shows /status, once a second.

import { call, useKey } from "./server.js";

const nodesById = Object.fromEntries(
  [...document.querySelectorAll("[id]")].map((node) => [node.id, node]),
);
const { version, state, login, key, workers, models, tenants, refusals, model } = nodesById;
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
  const cell = (contents) => element("td", "", ...[contents].flat());
  const row = (cells) => element("tr", "", ...cells.map(cell));
  fill(body, (rows.length ? rows : [[element("span", "quiet", "None")]]).map(row));
}

function size(bytes) {
  if (bytes < 2 ** 30) return `${Math.round(bytes / 2 ** 20)} MiB`;
  return `${(bytes / 2 ** 30).toFixed(2)} GiB`;
}

const number = (count) => count.toLocaleString("en");

function ago(seconds) {
  const units = [["d", 86400], ["h", 3600], ["min", 60]];
  const [unit, length] = units.find(([, length]) => seconds >= length) ?? ["s", 1];
  return `${Math.floor(seconds / length)} ${unit} ago`;
}

function bar(memory) {
  const part = (name, side, bytes) => {
    const node = element("div", name);
    const percent = (100 * Math.max(0, bytes)) / memory.limit_bytes;
    node.style[side] = `${Math.min(100, percent).toFixed(2)}%`;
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
  const title = [`Worker ${worker.name}`, worker.device, worker.model].filter(Boolean);
  const name = element("b", "", title.join(" · "));
  const used = memory ? `${size(memory.used_bytes)} of ${size(memory.limit_bytes)}` : "";
  const facts = memory && [
    `${worker.requests_running} running`,
    `KV cache ${number(worker.kv_cache_used_tokens)} of ${number(cache)} tokens`,
    `peak ${size(memory.peak_bytes)}, planned ${size(memory.planned_peak_bytes)}`,
    `${worker.preemptions} preemptions`,
    `${worker.oom_recoveries} recoveries`,
    ...(worker.weight_moves ? [`${worker.weight_moves} moves of weights`] : []),
  ];
  const troubles = [
    worker.draining ? "Draining" : !worker.ready && `Not ready: ${worker.problem}`,
    available < cache && `Another process leaves room for ${number(available)} tokens`,
    worker.offloaded_layers &&
      `${worker.offloaded_layers} of ${worker.layers} layers run on the CPU, ` +
        `${worker.wholly_offloaded_layers} of them with their attention`,
  ];
  return element(
    "div",
    "worker",
    element("p", "", name, element("span", "", used)),
    ...(memory ? [bar(memory), element("p", "quiet", facts.join(" · "))] : []),
    ...troubles.filter(Boolean).map((trouble) => element("p", "trouble", trouble)),
  );
}

function modelRow({ name, workers_ready, requests_running, requests_waiting }) {
  return [name, workers_ready, requests_running, requests_waiting];
}

function tenantRow({ name, requests_running, waiting }) {
  const waits = waiting
    .filter((wait) => wait.requests)
    .map((wait) => `${wait.requests} ${CAUSES[wait.cause]}`);
  return [name, requests_running, waits.join(", ") || 0];
}

function refusalRow({ reason, message, count, seconds_ago }) {
  return [[reason, element("p", "quiet", message)], number(count), ago(seconds_ago)];
}

function show(status) {
  version.textContent = status.version;
  if (status.ready) say("Ready", false);
  else say(status.draining ? "Draining" : "No worker is ready", true);
  fill(workers, status.workers.map(showWorker));
  table(models, status.models.map(modelRow));
  table(tenants, status.tenants.map(tenantRow));
  table(refusals, status.refusals.map(refusalRow));
  fill(model, status.models.map(({ name }) => new Option(name, name)));
}

function say(text, isTrouble) {
  if (state.textContent !== text) state.textContent = text;
  state.classList.toggle("trouble", isTrouble);
}

async function refresh() {
  try {
    const response = await call("status", { signal: AbortSignal.timeout(5000) });
    show(await response.json());
    main.hidden = false;
  } catch (error) {
    // Each try without a key would count as a refusal, so the page waits for a key.
    if (error.status === 401) {
      say(key.value ? "That key is not known" : "This server needs an API key", true);
      main.hidden = true;
      login.hidden = false;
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
