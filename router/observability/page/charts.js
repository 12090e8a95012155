// The charts. A point is a Unix time and a value, and a line breaks where a value is null.

function showCharts(run) {
  const dots = (field) => run.charted.map((request) => [endOf(request), request[field]]);
  const rates = run.samples.map((last) => [last.now, run.rate((sample) => sample.tokens, last)]);
  show($("rates-note"), `Generated for ${run.clients}.`);
  chart($("rates"), run.now, amount, { decode: rates }, "Measuring, from when this page opened.", true);
  const none = "No request that ended in the last 2 minutes has one.";
  chart($("firsts"), run.now, time, { prefill: dots("first_token_s") }, none);
  chart($("gaps"), run.now, time, { transfer: dots("longest_gap_s"), decode: dots("mean_gap_s") }, none);
}

function chart(node, now, format, series, whyEmpty, isLine = false) {
  const { width, height } = node.getBoundingClientRect();
  const points = Object.values(series).flat().filter(([, value]) => value != null);
  if (!points.length) return show(node, html("p", "empty", whyEmpty));
  const most = Math.max(...points.map(([, value]) => value)) || 2;
  const top = [1, 2, 4, 6, 8, 10].map((step) => step * 10 ** Math.floor(Math.log10(most))).find((v) => v >= most);
  const span = [30, 60].find((s) => points.every(([at]) => at > now - s)) ?? CHART_S;
  const x = (at) => width - 4 - ((now - at) / span) * (width - 58);
  const y = (value) => height - 22 - (value / top) * (height - 32);
  const drawing = svg("svg", { role: "img", "aria-label": `The highest is ${format(most)}.` });
  drawing.append(
    svg("text", { x: x(now - span), y: height - 4 }, clock(now - span)),
    svg("text", { x: width, y: height - 4, "text-anchor": "end" }, clock(now)),
  );
  for (const value of [0, top / 2, top]) {
    drawing.append(
      svg("line", { x1: x(now - span), x2: width, y1: y(value), y2: y(value) }),
      svg("text", { class: "tick", x: 48, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
    );
  }
  for (const [kind, each] of Object.entries(series)) {
    const pen = (at) => (isLine && each[at - 1]?.[1] != null ? "L" : "M");
    const d = each.map(([when, value], at) => (value == null ? "" : `${pen(at)}${x(when)} ${y(value)}h0`)).join("");
    drawing.append(svg("path", { class: kind, d, "stroke-width": isLine ? 2 : 5 }));
  }
  show(node, drawing);
}
