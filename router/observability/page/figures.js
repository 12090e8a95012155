// The headline figures, each with what it means or why there is none.

function median(values) {
  const sorted = values.toSorted((a, b) => a - b);
  return sorted.length ? (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2 : null;
}

function draftsFigure(run) {
  const accepted = run.total("accepted_tokens");
  const drafted = run.total("draft_tokens");
  const drafters = [...new Set(run.cluster.workers.map((worker) => worker.drafter).filter(Boolean))].join(" and ");
  const guesses = drafted ? `${count(accepted)} of ${count(drafted)}` : "None by these workers yet";
  const note = drafters ? `Tokens that ${drafters} speculation guessed right. ${guesses}.` : "Speculation is off.";
  return ["Drafts accepted", percent(accepted, drafted), note];
}

function showFigures(run) {
  function latency(field, meaning) {
    const values = run.charted.map((request) => request[field]).filter((value) => value != null);
    const source = values.length ? `Of the last ${some(values.length, "request")}.` : "None in the last 2 minutes.";
    return [time(median(values)), `${meaning} ${source}`];
  }
  const metric = (name) => run.metric(`disagg_${name}`);
  const isTenant = Boolean(run.cluster.only_tenant);
  const open = metric("open_requests");
  const waiting = run.metric("vllm:num_requests_waiting", { model_name: run.model });
  const cached = metric("cached_tokens_total");
  const prompts = metric("prompt_tokens_total");
  const figures = [
    ["Tokens a second", amount(run.rate((sample) => sample.tokens)), `Generated for ${run.clients}, over ${RATE_S} s.`],
    ["TTFT, median", ...latency("first_token_s", "Time to first token.")],
    ["ITL, median", ...latency("mean_gap_s", "A request's mean inter-token latency.")],
    isTenant
      ? ["Open", count(open), "This tenant's requests in progress."]
      : ["Open / waiting", `${open} / ${waiting}`, "Requests in progress, and those in a queue."],
    ["Prefix cache hits", percent(cached, prompts), `Prompt tokens that needed no prefill.${prompts ? "" : " No prompt yet."}`],
    ...(isTenant ? [] : [draftsFigure(run)]),
    ["Recoveries", count(metric("recoveries_total")), "Requests resumed after a worker or a transfer failed."],
  ];
  const card = ([name, value, note]) => html("div", "card", html("h2", "", name), html("b", "", value), html("p", "note", note));
  show($("figures"), ...figures.map(card));
}
