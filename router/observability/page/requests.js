// The list of requests, its search, and each one's details.

const ROWS = 12;

const stageOf = (request) => request.timeline.at(-1)?.stage ?? "queue";

function showRequests(run, mine) {
  const wanted = $("search").value.trim().toLowerCase();
  const matches = (request) => [request.id, request.client_request_id].some((id) => id?.toLowerCase().includes(wanted));
  const [open, ended] = [run.open.filter(matches), run.ended.filter(matches)];
  const oldest = open.slice(0, Math.max(ROWS / 2, ROWS - ended.length));
  const chosen = [...oldest, ...ended.toReversed()].slice(0, ROWS);
  // A row that is being read stays, however many come after it.
  const held = [...$("requests").querySelectorAll("[open], details:focus-within")].map((node) => node.id);
  const all = [...open, ...ended];
  const shown = all.filter((request) => chosen.includes(request) || held.includes(nameOf(request)));
  shown.sort((a, b) => b.arrived_at - a.arrived_at || a.index - b.index);
  const longest = Math.max(...shown.map(took));
  show($("requests"), ...shown.map((request) => requestRow(request, longest, request.id === mine)));
  const none = wanted
    ? `No id matches. The server keeps the last ${count(KEPT_REQUESTS)} requests to end, and lists the oldest 100 in progress.`
    : "No requests yet. Try a prompt here, or send one to /v1/chat/completions.";
  show($("listed"), all.length ? `${shown.length} of ${some(all.length, "request")}, newest first. Select one for its details.` : none);
}

function requestRow(request, longest, isMine) {
  const { id, index, outcome, recoveries } = request;
  const status = { open: `in ${stageOf(request)}`, finished: time(took(request)) }[outcome] ?? outcome;
  const summary = html(
    "summary",
    "",
    html("span", isMine ? "id mine" : "id", id.replace(/^[a-z]+[-_]/, "").slice(0, 8) + (index ? `/${index}` : "")),
    html("span", recoveries ? "path bad" : "path dim", request.path),
    html("span", "tokens", `${count(request.prompt_tokens)} / ${count(request.completion_tokens)}`),
    bar(request.timeline.map(({ stage, took_s }) => [stage, took_s / longest])),
    html("span", outcome === "failed" ? "status bad" : "status", status),
  );
  const facts = {
    Id: id,
    "Client's id": request.client_request_id ?? "none",
    Tenant: request.tenant,
    Arrived: `${clock(request.arrived_at)}, ${outcome}`,
    Stages: stageTimes(request),
    TTFT: time(request.first_token_s),
    ITL: `mean ${time(request.mean_gap_s)}, longest ${time(request.longest_gap_s)}`,
    Tokens: `${count(request.prompt_tokens)} in, of which ${count(request.cached_tokens)} cached; ${count(request.completion_tokens)} out`,
    Recoveries: recoveries,
  };
  const list = html("dl", "", ...Object.entries(facts).flatMap(([name, fact]) => [html("dt", "dim", name), html("dd", "", fact)]));
  return Object.assign(html("details", "", summary, list), { id: nameOf(request), open: $(nameOf(request))?.open });
}

function stageTimes(request) {
  return request.timeline.map(({ stage, took_s }) => `${stage} ${time(took_s)}`.replaceAll(" ", "\u00a0")).join(", ");
}
