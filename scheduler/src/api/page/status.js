// Shows /status, once a second.

import { call, hasKey, useKey } from "./server.js";

const nodesById = Object.fromEntries(
  [...document.querySelectorAll("[id]")].map((node) => [node.id, node]),
);
const { version, state, login, key, workers, models, tenants, refusals, model } = nodesById;
const { bottlenecks } = nodesById;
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
  if (bytes > 0 && bytes < 2 ** 20) return `${Math.ceil(bytes / 2 ** 10)} KiB`;
  if (bytes < 2 ** 30) return `${Math.round(bytes / 2 ** 20)} MiB`;
  return `${(bytes / 2 ** 30).toFixed(2)} GiB`;
}

const number = (count) => count.toLocaleString("en");

function ago(seconds) {
  const units = [["d", 86400], ["h", 3600], ["min", 60]];
  const [unit, length] = units.find(([, length]) => seconds >= length) ?? ["s", 1];
  return `${Math.floor(seconds / length)} ${unit} ago`;
}

// A bar of a worker's memory, and a legend with the size of each part.
function chart(memory) {
  const other = Math.max(0, memory.used_bytes - memory.weights_bytes - memory.kv_cache_bytes);
  const parts = [
    ["weights", "Weights", memory.weights_bytes],
    ["cache", "KV cache", memory.kv_cache_bytes],
    ["other", "Workspace and overhead", other],
    ["line", "Planned peak", memory.planned_peak_bytes],
  ];
  const piece = ([name, , bytes]) => {
    const node = element("div", bytes > 0 ? `${name} present` : name);
    const percent = Math.min(100, (100 * bytes) / memory.limit_bytes);
    node.style[name === "line" ? "left" : "width"] = `${percent.toFixed(2)}%`;
    return node;
  };
  const figure = ([name, label, bytes]) => element("span", name, `${label} ${size(bytes)}`);
  return [
    element("div", "bar", ...parts.map(piece)),
    element("p", "legend quiet", ...parts.map(figure)),
  ];
}

function modelOnWorker({ name, state, problem, weights_bytes, kv_cache_bytes, requests_running }) {
  if (state === "failed") return element("p", "trouble", `${name} cannot be served: ${problem}`);
  const held = `, in ${size(weights_bytes + kv_cache_bytes)}, with ${requests_running} running`;
  return element("p", "quiet", `${name} is ${state}${state === "loaded" ? held : ""}`);
}

function showWorker(worker) {
  const { memory, kv_cache_tokens: cache, kv_cache_available_tokens: available } = worker;
  const several = worker.models.length > 1 ? worker.models : [];
  const served = several.length ? `${several.length} models` : worker.model;
  const title = [`Worker ${worker.name}`, worker.device, served].filter(Boolean);
  const name = element("b", "", title.join(" · "));
  const used = memory ? `${size(memory.used_bytes)} of ${size(memory.limit_bytes)}` : "";
  const facts = memory && [
    `${worker.requests_running} running`,
    `KV cache ${number(worker.kv_cache_used_tokens)} of ${number(cache)} tokens`,
    `peak ${size(memory.peak_bytes)}`,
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
    ...(memory ? [...chart(memory), element("p", "quiet", facts.join(" · "))] : []),
    ...several.map(modelOnWorker),
    ...troubles.filter(Boolean).map((trouble) => element("p", "trouble", trouble)),
  );
}

function modelRow({ name, parent, workers_ready, requests_running, requests_waiting }) {
  if (parent) return [[name, element("p", "quiet", `An adapter of ${parent}`)], workers_ready];
  return [name, workers_ready, requests_running, requests_waiting];
}

function generates({ problem, capabilities }) {
  return !problem && !capabilities.includes("embeddings") && !capabilities.includes("rerank");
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
  fill(bottlenecks, status.bottlenecks.map((sentence) => element("p", "", sentence)));
  fill(model, status.models.filter(generates).map(({ name }) => new Option(name, name)));
}

function say(text, isTrouble) {
  if (state.textContent !== text) state.textContent = text;
  state.classList.toggle("trouble", isTrouble);
}

let wasKeyRefused = false;

function askForKey() {
  say(wasKeyRefused ? "That key is not known" : "This server needs an API key", true);
  main.hidden = true;
  if (login.hidden) {
    login.hidden = false;
    key.select();
  }
}

async function get(path) {
  return (await call(path, { signal: AbortSignal.timeout(5000) })).json();
}

// A call without a key would count as a refusal, so the page first asks whether one is needed.
async function refresh() {
  try {
    if (!hasKey() && (await get("page/access")).needs_key) return askForKey();
    show(await get("status"));
    login.hidden = true;
    main.hidden = false;
    main.classList.remove("stale");
  } catch (error) {
    if (error.status === 401) {
      wasKeyRefused = hasKey();
      useKey("");
      return askForKey();
    }
    const dimmed = main.hidden ? "" : ", so these figures are old";
    say(`The server does not answer${dimmed}`, true);
    main.classList.add("stale");
  }
}

async function keepRefreshing() {
  await refresh();
  setTimeout(keepRefreshing, 1000);
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(key.value);
  login.hidden = true;
  refresh();
});
keepRefreshing();
