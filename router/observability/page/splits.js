// How many requests were split, and why the others were not. The server supplies EXPLANATIONS.

// A request counts once, by its first attempt. One that has had no worker yet has no reason.
const reasonOf = (request) => request.attempts[0]?.reason;

function showSplits(run) {
  const decided = run.charted.filter(reasonOf);
  const byReason = Map.groupBy(decided, reasonOf);
  const split = byReason.get("split")?.length ?? 0;
  byReason.delete("split");

  const lately = decided.length ? `${count(split)} of the last ${some(decided.length, "request")} that ended.` : "No request has ended in the last 2 minutes.";
  show($("split-share"), percent(split, decided.length));
  show($("split-note"), `Prefilled by one worker and decoded by another. ${lately} ${splitsSinceStart(run)}`);

  const commonestFirst = [...byReason].sort(([, a], [, b]) => b.length - a.length);
  const rows = commonestFirst.map(([reason, requests]) => reasonRow(reason, requests.length, decided.length));
  const none = decided.length ? "Every request was split." : "No reasons to show.";
  show($("reasons"), ...(rows.length ? rows : [html("li", "note", none)]));
}

function splitsSinceStart(run) {
  const decisions = (reason) => run.metric("disagg_split_decisions_total", { reason });
  const total = sum(["split", ...Object.keys(EXPLANATIONS)].map(decisions));
  return total ? `Since the server started, ${percent(decisions("split"), total)}.` : "";
}

function reasonRow(reason, requests, total) {
  const detail = html("span", "note", `(${reason}, ${some(requests, "request")})`);
  const why = html("span", "", `because ${EXPLANATIONS[reason]} `, detail);
  return html("li", "", html("b", "", percent(requests, total)), why);
}

// For a request's details. A request has a further attempt after a failure or a migration.
function describeSplit({ attempts }) {
  if (!attempts.length) return "not decided: it has had no worker";
  return attempts.map(describeReason).join("; then ");
}

function describeReason({ reason }) {
  if (reason === "split") return "yes";
  if (reason === "migration") return EXPLANATIONS.migration;
  return `no, because ${EXPLANATIONS[reason]}`;
}
