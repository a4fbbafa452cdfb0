// Every name and message goes into the page as text, and never as markup.
"use strict";

const PERIOD_MS = 1000;
const POINTS = 120;
const SHOWN_REPLY = 100000;

const byId = (id) => document.getElementById(id);
const moments = [];
let timer;

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// Addresses are relative, so that the page works behind a proxy that adds a prefix.
function ask(path, options = {}) {
  const key = byId("key").value;
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  return fetch(`.${path}`, { ...options, headers });
}

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${number(bytes / 1024 ** power)} ${["B", "KB", "MB", "GB"][power]}`;
}

function number(value) {
  const digits = value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString("en", digits);
}

function duration(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const [length, name] = units.find(([length]) => seconds >= 2 * length) ?? units.at(-1);
  return `${Math.floor(seconds / length)} ${name}`;
}

const clock = (seconds) => new Date(1000 * seconds).toLocaleString();
const total = (items, of) => items.reduce((sum, item) => sum + of(item), 0);
const label = (model) => model.name + (model.version === null ? "" : `, version ${model.version}`);

// Redrawing what has not changed would lose the reader's selection.
function hasChanged(target, content) {
  const before = target.dataset.content;
  target.dataset.content = JSON.stringify(content);
  return target.dataset.content !== before;
}

function fillTable(id, headings, rows) {
  const table = byId(id);
  if (!hasChanged(table, rows)) return;
  table.replaceChildren();
  if (!rows.length) return table.insertRow().append(element("td", "None", "none"));
  table.insertRow().append(...headings.map((heading) => element("th", heading)));
  const cell = (text) => element("td", text ?? "", String(text).length > 28 ? "long" : "");
  rows.forEach((row) => table.insertRow().append(...row.map(cell)));
}

function fillChoices(id, choices) {
  const select = byId(id);
  const chosen = select.value;
  if (!hasChanged(select, choices)) return;
  select.replaceChildren(...choices.map(([value, text]) => new Option(text, value)));
  if (choices.some(([value]) => value === chosen)) select.value = chosen;
}

function plot(title, values) {
  const known = values.filter(Number.isFinite);
  const top = Math.max(...known, 0);
  const place = (value, index) => `${POINTS - values.length + index} ${100 - (100 * value) / (top || 1)}`;
  // With no requests there is no latency, and the line has a gap.
  const steps = values.map((value, index) => {
    if (!Number.isFinite(value)) return "";
    return Number.isFinite(values[index - 1]) ? `L${place(value, index)}` : `M${place(value, index)}h0`;
  });
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", `0 0 ${POINTS} 100`);
  svg.setAttribute("preserveAspectRatio", "none");
  path.setAttribute("d", steps.join(""));
  svg.append(path);
  const scale = element("small");
  scale.append(element("span", "last 2 minutes"), element("span", `peak ${number(top)}`));
  const latest = values.at(-1);
  const figure = element("figure");
  figure.append(element("figcaption", title), element("b", Number.isFinite(latest) ? number(latest) : "–"), svg, scale);
  return figure;
}

function drawPlots() {
  const shown = byId("shown").value;
  const sum = (moment, of) => total(moment.models.filter((model) => !shown || model.name === shown), of);
  const series = (of) => moments.slice(1).map((now, index) => {
    // A count falls when its model is unloaded.
    const growth = (part) => Math.max(0, sum(now, part) - sum(moments[index], part));
    return of(growth, now, (now.at - moments[index].at) / 1000);
  });
  const mean = (key) => (growth) => growth((model) => model[key].sum) / growth((model) => model[key].count);
  byId("plots").replaceChildren(
    plot("Requests a second", series((growth, _, seconds) => growth((model) => model.answered + model.failed) / seconds)),
    plot("Mean latency, ms", series((growth) => 1000 * mean("latency")(growth))),
    plot("Queue", series((_, now) => sum(now, (model) => model.queue))),
    plot("Mean batch size", series(mean("batch"))),
  );
}

function memoryRows({ models, memory }) {
  const rows = models.flatMap((model) => model.memory.flatMap((share) => {
    const part = 1 / model.memory.length;
    const cache = model.kv_cache && (share.kv_cache * model.kv_cache.used) / model.kv_cache.capacity;
    const adapters = part * total(model.adapters ?? [], (adapter) => adapter.bytes ?? 0);
    return [
      ["Weights", size(share.weights), ""],
      share.kv_cache && ["KV cache", size(cache || 0), size(share.kv_cache)],
      share.adapters && ["Adapters", size(adapters), size(share.adapters)],
    ].filter(Boolean).map(([use, ...sizes]) => [use, label(model), share.device, ...sizes]);
  }));
  rows.push(["Requests in flight", "", "cpu", size(memory.requests), size(memory.for_requests)]);
  return [...rows, ["The whole process", "", "cpu", size(memory.resident ?? 0), ""]];
}

function draw(status) {
  const { models } = status;
  const more = status.model_count > models.length ? `; showing ${models.length} of ${status.model_count} models` : "";
  byId("about").textContent = `version ${status.version}; up for ${duration(status.uptime)}; ${status.threads} threads${more}`;
  const names = [...new Set(models.map((model) => model.name))].map((name) => [name, name]);
  const tried = byId("model").value;
  fillChoices("shown", [["", "All models"], ...names]);
  fillChoices("model", names);
  if (byId("model").value !== tried) showExample();
  drawPlots();
  fillTable("models", ["Model", "Kind", "Task", "Devices", "Source", "Answered", "Failed"], models.map((model) => {
    const devices = [...new Set(model.memory.map((share) => share.device))].join(", ");
    return [label(model), model.kind, model.task, devices, model.source, number(model.answered), number(model.failed)];
  }));
  fillTable("memory", ["Use", "Model", "Device", "In use", "Limit"], memoryRows(status));
  fillTable("adapters", ["Adapter", "Model", "Residency", "Version", "Loaded", "Source"], models.flatMap((model) =>
    (model.adapters ?? []).map((adapter) => [
      adapter.name,
      label(model),
      adapter.version ? `${adapter.pin ? "Pinned" : "In memory"}, ${size(adapter.bytes)}` : "Not loaded",
      adapter.version?.slice(0, 12),
      adapter.loaded_at && clock(adapter.loaded_at),
      adapter.src,
    ])));
  fillTable("errors", ["Time", "Status", "Model", "Request", "Message"], status.errors.map((error) =>
    [clock(error.time), error.status, error.model, error.id, error.message]));
}

function showState(text) {
  byId("state").textContent = text;
  byId("state").className = text === "Ready" ? "ready" : "";
}

async function refresh() {
  try {
    const reply = await ask("/status.json");
    byId("login").hidden = reply.status !== 401;
    document.querySelector("main").hidden = reply.status === 401;
    if (reply.status === 401) return showState(byId("key").value ? "That key is wrong" : "The API key is needed");
    const status = await reply.json();
    moments.push({ at: performance.now(), models: status.models });
    moments.splice(0, moments.length - POINTS - 1);
    showState(status.is_ready ? "Ready" : "Not ready");
    draw(status);
  } catch (error) {
    showState("No answer from the server");
    console.warn(error);
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, PERIOD_MS);
}

async function showExample() {
  const name = encodeURIComponent(byId("model").value);
  const reply = await ask(`/status/examples/${name}`);
  const example = reply.ok ? await reply.json() : { path: `/predictions/${name}` };
  byId("path").value = example.path;
  byId("type").value = example.content_type ?? "application/json";
  byId("body").value = example.body ?? "";
}

async function send() {
  const started = performance.now();
  byId("outcome").textContent = "Waiting…";
  try {
    const options = { method: "POST", headers: { "Content-Type": byId("type").value }, body: byId("body").value };
    const reply = await ask(byId("path").value, options);
    const text = await reply.text();
    byId("outcome").textContent = `${reply.status} in ${number(performance.now() - started)} ms`;
    byId("reply").textContent = text.length > SHOWN_REPLY ? `${text.slice(0, SHOWN_REPLY)}…` : text;
    byId("reply").hidden = false;
  } catch (error) {
    byId("outcome").textContent = error.message;
  }
}

for (const [id, action] of [["login", refresh], ["try", send]]) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}
byId("shown").addEventListener("change", drawPlots);
byId("model").addEventListener("change", showExample);
refresh();
