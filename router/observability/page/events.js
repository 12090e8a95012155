// What has lately happened to the workers and the routers.

const FIRST_EVENTS = 5;
const FAULTS = ["died", "went silent", "failed to load", "failed", "was refused"];

let showsAllEvents = false;

function showEvents({ cluster: { events }, now }) {
  function line({ time: unixS, who, what, why }) {
    const isToday = day(unixS) === day(now);
    const when = html("span", "dim", isToday ? clock(unixS) : `${day(unixS)} ${clock(unixS)}`);
    const sentence = html("span", FAULTS.includes(what) ? "bad" : "", `${who} ${what}`);
    return html("li", "", when, html("span", "", sentence, why ? html("span", "dim", `: ${why}`) : ""));
  }
  // A replacement causes several events, which must not push the latest faults out of sight.
  const faults = events.filter((event) => FAULTS.includes(event.what));
  const latest = [...events.slice(-FIRST_EVENTS), ...faults.slice(-FIRST_EVENTS)];
  const shown = events.filter((event) => showsAllEvents || latest.includes(event)).toReversed();
  show($("events"), ...(shown.length ? shown.map(line) : [html("li", "empty", "Nothing has happened yet.")]));
  $("all-events").hidden = events.length <= FIRST_EVENTS;
  show($("all-events"), showsAllEvents ? "Show fewer" : `Show all ${events.length}`);
}
