// Text reaches the page only as text nodes. The page's policy forbids parsing any string as HTML.

const POLL_MS = 1000;
const CHART_S = 120;
const RATE_S = 5;
const ROWS = 12;
const STAGES = ["queue", "prefill", "transfer", "decode"];

const $ = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const took = (request) => sum(STAGES.map((stage) => request[`${stage}_s`]));
const endOf = (request) => request.arrived_at + took(request);
const count = (value) => Math.round(value).toLocaleString("en");
const time = (s) => (s == null ? "–" : s < 1 ? `${+(s * 1e3).toPrecision(3)} ms` : `${+s.toPrecision(3)} s`);
const median = (values) => values.filter((v) => v != null).sort((a, b) => a - b).find((_, at, all) => at === all.length >> 1);
const unbroken = (text) => text.replaceAll(" ", "\u00a0");
const stages = (request) => STAGES.map((stage) => unbroken(`${stage} ${time(request[`${stage}_s`])}`)).join(", ");

let key = sessionStorage.getItem("key");
let ended = [];
let samples = [];
let mine = null; // the id of the answer in the box
let asking = null;

function html(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function svg(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function bar(parts) {
  const node = html("div", "bar");
  for (const [kind, share] of parts) node.appendChild(html("i", kind)).style.width = `${100 * share}%`;
  return node;
}

async function call(route, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(route, { headers, signal: AbortSignal.timeout(10_000), ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? response.statusText), { status: response.status });
}

async function refresh() {
  const [{ workers }, recent, metrics] = await Promise.all([
    call("cluster_info").then((response) => response.json()),
    call(`perf_metrics?since=${samples.at(-1)?.now ?? 0}`).then((response) => response.json()),
    call("metrics").then((response) => response.text()),
  ]);
  if (!$("model").textContent) $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
  const { now } = recent;
  const metric = (name) => Number(metrics.match(new RegExp(`^${name}(?:{.*})? (.+)$`, "m"))[1]);
  const sent = sum(workers.map((worker) => worker.bytes_sent));
  samples = samples.filter((sample) => sample.now > now - CHART_S);
  samples.push({ now, sent, tokens: metric("disagg_completion_tokens_total") });
  ended = [...ended, ...recent.requests].slice(-4096);
  const charted = ended.filter((request) => endOf(request) > now - CHART_S);

  $("lock").hidden = true;
  document.querySelector("main").hidden = false;
  showFigures(metric, charted);
  showWorkers(workers);
  showTransfers(workers, [...charted, ...recent.open].filter((request) => endOf(request) > now - RATE_S));
  showCharts(now, charted);
  showRequests(recent.open);
}

// A counter's rise each second. Counters fall when a worker or the server is replaced.
function rate(name, last = samples.at(-1)) {
  const first = samples.find((sample) => sample.now >= last.now - RATE_S);
  return Math.max(0, (last[name] - first[name]) / (last.now - first.now) || 0);
}

function showFigures(metric, charted) {
  const hits = metric("disagg_cached_tokens_total") / metric("disagg_prompt_tokens_total") || 0;
  const figures = {
    "Tokens a second": count(rate("tokens")),
    "TTFT, median": time(median(charted.map((request) => request.first_token_s))),
    "ITL, median": time(median(charted.map((request) => request.mean_gap_s))),
    "Open / waiting": `${metric("disagg_open_requests")} / ${metric("vllm:num_requests_waiting")}`,
    "Prefix cache hits": `${count(100 * hits)}%`,
    Recoveries: count(metric("disagg_recoveries_total")),
  };
  const card = ([name, value]) => html("div", "card", html("span", "dim", name), html("b", "", value));
  $("figures").replaceChildren(...Object.entries(figures).map(card));
}

function showWorkers(workers) {
  function card(worker) {
    const state = html("span", worker.state === "ready" ? "dim" : "bad", worker.state);
    const slots = worker.slots_in_use ? `, ${worker.slots_in_use} state slots` : "";
    const cache = `${count(worker.blocks_in_use)} of ${count(worker.blocks_total)} KV blocks${slots}`;
    const load = `${worker.running} running, ${worker.waiting} waiting`;
    const node = html(
      "div",
      `worker ${worker.role}`,
      html("div", "row", html("b", "", worker.id), state),
      bar([["", worker.blocks_in_use / worker.blocks_total || 0]]),
      html("div", "row dim", html("span", "", load), html("span", "", cache)),
    );
    node.id = `worker-${worker.id}`;
    return node;
  }
  for (const role of ["context", "generation"]) {
    const cards = workers.filter((worker) => worker.role === role).map(card);
    $(role).replaceChildren(...(cards.length ? cards : [html("p", "dim", "None")]));
  }
}

// A wire joins each pair of workers that has shared a request lately, thicker for more of them.
function showTransfers(workers, lately) {
  const open = sum(workers.filter((w) => w.role === "generation").map((w) => w.transfers_in_flight));
  const failed = sum(workers.map((worker) => worker.transfers_failed));
  const speed = `${(rate("sent") / 1e6).toFixed(1)} MB/s`;
  $("moving").textContent = `${speed}, ${open} in flight${failed ? `, ${failed} failed` : ""}`;
  const frame = $("wires").getBoundingClientRect();
  const pairs = Map.groupBy(lately, (request) => `${request.prefilled_by} ${request.decoded_by[0]}`);
  const wires = [];
  for (const [pair, requests] of pairs) {
    const [from, to] = pair.split(" ").map((id) => $(`worker-${id}`)?.getBoundingClientRect());
    if (!from || !to || from.left >= to.left) continue;
    const [y0, y1] = [from, to].map((box) => box.top + box.height / 2 - frame.top);
    const d = `M0 ${y0} C${frame.width / 2} ${y0} ${frame.width / 2} ${y1} ${frame.width} ${y1}`;
    wires.push(svg("path", { d, class: "transfer", "stroke-width": Math.min(9, 1 + requests.length) }));
  }
  $("wires").replaceChildren(...wires);
}

function showCharts(now, charted) {
  const dots = (field) => charted.filter((r) => r[field] != null).map((r) => [endOf(r), r[field]]);
  const rates = samples.slice(1).map((sample) => [sample.now, rate("tokens", sample)]);
  chart($("rates"), now, count, { decode: rates }, true);
  chart($("firsts"), now, time, { prefill: dots("first_token_s") });
  chart($("gaps"), now, time, { transfer: dots("longest_gap_s"), decode: dots("mean_gap_s") });
}

function chart(node, now, format, series, joined = false) {
  const { width, height } = node.getBoundingClientRect();
  const points = Object.values(series).flat();
  const most = Math.max(0, ...points.map(([, value]) => value)) || 2;
  const top = [1, 2, 4, 6, 8, 10].map((step) => step * 10 ** Math.floor(Math.log10(most))).find((v) => v >= most);
  const span = [30, 60].find((s) => points.every(([at]) => at > now - s)) ?? CHART_S;
  const x = (at) => width - 4 - ((now - at) / span) * (width - 56);
  const y = (value) => height - 18 - (value / top) * (height - 26);
  node.replaceChildren(
    svg("text", { x: x(now - span), y: height - 2 }, `${span} s ago`),
    svg("text", { x: width, y: height - 2, "text-anchor": "end" }, "now"),
  );
  for (const value of [0, top / 2, top]) {
    node.append(
      svg("line", { x1: x(now - span), x2: width, y1: y(value), y2: y(value) }),
      svg("text", { x: 46, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
    );
  }
  for (const [kind, each] of Object.entries(series)) {
    const places = each.map(([at, value]) => `${x(at)} ${y(value)}`);
    const d = places.map((place) => `M${place}h0`).join("");
    node.append(joined ? svg("polyline", { class: kind, points: places }) : svg("path", { class: kind, d }));
  }
}

function showRequests(open) {
  const shown = [...open.slice(0, ROWS / 2).reverse(), ...ended.slice(-ROWS).reverse()].slice(0, ROWS);
  const longest = Math.max(...shown.map(took));
  function row(request) {
    const { id, index, outcome, recoveries } = request;
    const path = [...new Set([request.prefilled_by, ...request.decoded_by])].filter(Boolean).join(" → ");
    const cells = [
      id.split("-")[1].slice(0, 8) + (index ? `/${index}` : ""),
      html("span", recoveries ? "bad" : "dim", path + (recoveries ? " (recovered)" : "")),
      `${count(request.prompt_tokens)} / ${count(request.completion_tokens)}`,
      bar(STAGES.map((stage) => [stage, request[`${stage}_s`] / longest])),
      outcome === "finished" ? time(took(request)) : html("span", outcome === "failed" ? "bad" : "dim", outcome),
    ];
    const node = html("tr", `${outcome} ${id === mine ? "mine" : ""}`, ...cells.map((c) => html("td", "", c)));
    node.title = `${id}\n${stages(request)}\n${request.cached_tokens} prompt tokens were cached`;
    return node;
  }
  $("requests").replaceChildren(...shown.map(row));
  const timing = ended.findLast((request) => request.id === mine);
  if (timing) $("verdict").textContent = stages(timing);
}

async function ask(signal) {
  const [chat, text] = [$("as-chat").checked, $("prompt").value];
  const input = chat ? { messages: [{ role: "user", content: text }] } : { prompt: text };
  const body = JSON.stringify({ ...input, max_tokens: $("length").valueAsNumber, stream: true });
  const response = await call(chat ? "v1/chat/completions" : "v1/completions", { method: "POST", body, signal });
  mine = response.headers.get("X-Request-Id");
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((each) => each !== "data: [DONE]")) {
      const { choices, error } = JSON.parse(event.slice("data: ".length));
      if (error) throw new Error(error.message);
      $("answer").append(choices[0].text ?? choices[0].delta.content ?? "");
    }
  }
}

$("try").onsubmit = async (event) => {
  event.preventDefault();
  if (asking) return asking.abort();
  [asking, mine] = [new AbortController(), null];
  $("answer").textContent = $("verdict").textContent = "";
  $("send").textContent = "Stop";
  await ask(asking.signal).catch((error) => {
    if (error.name !== "AbortError") $("answer").append(html("p", "bad", error.message));
  });
  asking = null;
  $("send").textContent = "Send";
};

function askForKey() {
  document.querySelector("main").hidden = true;
  $("lock").hidden = false;
  if (key) $("lock-note").replaceChildren(html("span", "bad", "That key was refused."));
  $("key").focus();
  return new Promise((resolve) => {
    $("lock").onsubmit = (event) => {
      event.preventDefault();
      // A header holds only bytes, and the server compares the key as UTF-8.
      key = String.fromCharCode(...new TextEncoder().encode($("key").value.trim()));
      sessionStorage.setItem("key", key);
      resolve();
    };
  });
}

for (;;) {
  try {
    if (!document.hidden) await refresh();
    $("link").textContent = "live";
  } catch (error) {
    $("link").replaceChildren(html("span", "bad", error.status === 401 ? "locked" : "no answer"));
    $("model").textContent = "";
    if (error.status === 401) {
      await askForKey();
      continue;
    }
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
