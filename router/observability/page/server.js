// Asks the server, and keeps what one run of it has said.

const CHART_S = 120;
const RATE_S = 5;
const KEPT_REQUESTS = 4096;
// Any router may answer, and each hears of the others' requests a little late.
const OVERLAP_S = 2;

const took = (request) => sum(request.timeline.map((stretch) => stretch.took_s));
const endOf = (request) => request.arrived_at + took(request);
const nameOf = (request) => `${request.id}/${request.index}`;

async function call(route, options = {}) {
  const [key, headers] = [sessionStorage.getItem("key"), { "Content-Type": "application/json" }];
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(route, { headers, signal: AbortSignal.timeout(10_000), ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? response.statusText), { status: response.status });
}

const get = async (route) => (await call(route)).json();

// Returns `run` brought up to date, or a new one if the server has restarted.
async function poll(run) {
  const cluster = await get("cluster_info");
  if (cluster.run_id !== run?.cluster.run_id) run = new Run((await get("v1/models")).data[0].id);
  const [recent, metrics] = await Promise.all([
    get(`perf_metrics?since=${run.now - OVERLAP_S}`),
    call("metrics").then((response) => response.text()),
  ]);
  return run.add(cluster, recent, metrics);
}

class Run {
  now = 0; // of the last answer, by the server's clock
  ended = [];
  samples = [];

  constructor(model) {
    this.model = model;
  }

  add(cluster, { now, open, requests }, metrics) {
    const ended = new Map([...this.ended, ...requests].map((request) => [nameOf(request), request]));
    Object.assign(this, { cluster, now, metrics, open: open.filter((request) => !ended.has(nameOf(request))) });
    this.ended = [...ended.values()].sort((a, b) => endOf(a) - endOf(b)).slice(-KEPT_REQUESTS);
    this.charted = this.ended.filter((request) => endOf(request) > now - CHART_S);
    this.samples = this.samples.filter((sample) => sample.now > now - CHART_S);
    const sent = cluster.workers.map((worker) => [worker.id, worker.bytes_sent]);
    this.samples.push({ now, tokens: this.metric("disagg_completion_tokens_total"), sent: new Map(sent) });
    return this;
  }

  // A series is absent until its first count.
  metric(name, labels = {}) {
    const pairs = Object.entries(labels).map(([label, value]) => `${label}=${JSON.stringify(value)}`);
    const start = pairs.length ? `\n${name}{${pairs}} ` : `\n${name} `;
    return parseFloat(this.metrics.split(start)[1] ?? 0);
  }

  get clients() {
    return this.cluster.only_tenant ? "this tenant" : "all clients";
  }

  total(field, workers = this.cluster.workers) {
    return sum(workers.map((worker) => worker[field]));
  }

  // A counter's rise each second, or null with no earlier sample to compare. A replaced worker's falls.
  rate(read, last = this.samples.at(-1)) {
    const first = this.samples.find((sample) => sample.now >= last.now - RATE_S);
    return first.now < last.now ? Math.max(0, read(last) - read(first)) / (last.now - first.now) : null;
  }
}
