// The list of requests, and each one's details.

const FIRST_ROWS = 12;
const MORE_ROWS = 50;

let rowLimit = FIRST_ROWS;

const stageOf = (request) => request.timeline.at(-1)?.stage ?? "queue";

function showRequests(run, answerId) {
  const listed = $("only-open").checked ? run.open : [...run.open, ...run.ended];
  const found = listed.filter(matcher($("search").value));
  found.sort((a, b) => b.arrived_at - a.arrived_at || a.index - b.index);
  // The page's own prompt stays, and so does a row that is being read, however many come after it.
  const beingRead = [...$("requests").querySelectorAll("[open], details:focus-within")].map((node) => node.id);
  const stays = (request) => isAnswer(request, answerId) || beingRead.includes(nameOf(request));
  const shown = found.filter((request, at) => at < rowLimit || stays(request));
  const longest = Math.max(...shown.map(took));
  show($("requests"), ...shown.map((request) => requestRow(request, longest, isAnswer(request, answerId))));
  const counted = `${count(shown.length)} of ${some(found.length, "request")}, newest first. Select one for its details.`;
  show($("listed"), found.length ? counted : whyNoRequests());
  $("more").hidden = shown.length === found.length;
}

function whyNoRequests() {
  if ($("search").value.trim()) {
    const kept = `the last ${count(KEPT_REQUESTS)} requests to end, and the oldest and newest 100 in progress`;
    return `No id matches. The server lists ${kept}.`;
  }
  if ($("only-open").checked) return "No request is in progress.";
  return "No requests yet. Try a prompt here, or send one to /v1/chat/completions.";
}

function requestRow(request, longest, isMine) {
  const { id, outcome } = request;
  const status = { open: `in ${stageOf(request)}`, finished: time(took(request)) }[outcome] ?? outcome;
  const isFailing = outcome === "failed" || status === "in recovery";
  const metFailure = request.attempts.some((attempt) => attempt.failure);
  const summary = html(
    "summary",
    "",
    html("span", isMine ? "id mine" : "id", shortNameOf(request)),
    html("span", metFailure ? "path bad" : "path dim", request.path),
    html("span", "tokens", `${count(request.prompt_tokens)} / ${count(request.completion_tokens)}`),
    bar(request.timeline.map((stretch) => [stretch.stage, stretch.took_s / longest])),
    html("span", isFailing ? "status bad" : "status", status),
  );
  const facts = {
    Id: id.startsWith("resp_") ? `${id}… (the whole id would open the response)` : id,
    "Client's id": request.client_request_id ?? "none",
    Tenant: request.tenant,
    Arrived: `${clock(request.arrived_at)}, ${outcome}`,
    Stages: stageTimes(request),
    Split: describeSplit(request),
    "Prefilled by": request.prefilled_by ?? "no worker",
    TTFT: time(request.first_token_s),
    ITL: `mean ${time(request.mean_gap_s)}, longest ${time(request.longest_gap_s)}`,
    Tokens: `${count(request.prompt_tokens)} in, of which ${count(request.cached_tokens)} cached; ${count(request.completion_tokens)} out`,
    Recoveries: request.recoveries,
  };
  const list = html("dl", "", ...Object.entries(facts).flatMap(([name, fact]) => [html("dt", "dim", name), html("dd", "", fact)]));
  return Object.assign(html("details", "", summary, list), { id: nameOf(request), open: $(nameOf(request))?.open });
}

function stageTimes(request) {
  return request.timeline.map(({ stage, took_s }) => `${stage}\u00a0${time(took_s).replace(" ", "\u00a0")}`).join(", ");
}

function showMoreRequests(run, answerId) {
  const firstNew = rowLimit;
  rowLimit += MORE_ROWS;
  showRequests(run, answerId);
  // The button may be gone, and a keyboard's focus with it.
  $("requests").children[firstNew]?.firstChild.focus();
}
