// Formats figures, and puts them on the page. Text gets there only as text nodes: the page's policy
// forbids parsing any string as HTML.

const $ = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const count = (value) => value.toLocaleString("en");
const some = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const rounded = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const amount = (value) => (value == null ? "–" : rounded(value));
const percent = (part, whole) => (whole ? `${+((100 * part) / whole).toFixed(1)}%` : "–");
const time = (s) => (s == null ? "–" : s < 1 ? `${+(s * 1e3).toPrecision(3)} ms` : `${+s.toPrecision(3)} s`);
const clock = (unixS) => new Date(unixS * 1e3).toLocaleTimeString("en-GB");
const day = (unixS) => new Date(unixS * 1e3).toLocaleDateString("en-GB", { day: "numeric", month: "short" });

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
  const node = html("span", "bar");
  for (const [kind, share] of parts) node.appendChild(html("i", kind)).style.width = `${100 * share}%`;
  return node;
}

// As `replaceChildren`, but what has not changed stays, and so keeps its focus and its selection.
function show(parent, ...children) {
  const before = [...parent.childNodes];
  const after = children.map((child, at) => {
    const node = child instanceof Node ? child : new Text(child);
    const old = node.id ? before.find((each) => each.id === node.id) : before[at];
    if (!old?.cloneNode().isEqualNode(node.cloneNode())) return node;
    show(old, ...node.childNodes);
    return old;
  });
  for (const old of before) if (!after.includes(old)) old.remove();
  after.forEach((node, at) => parent.childNodes[at] === node || parent.insertBefore(node, parent.childNodes[at]));
}
