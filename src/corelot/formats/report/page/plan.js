"use strict";

// Names come from users' files. They only ever go into text nodes and `title` attributes.
const { plan, machines, machineOf } = JSON.parse(document.getElementById("data").textContent);
const PAGE = 60;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const row = (...cells) => element("tr", "", ...cells.map((cell) => element("td", "", cell)));
const number = (value) => value.toLocaleString("en-US", { maximumFractionDigits: 1 });
const cpus = (value) => `${number(value)} CPU${value === 1 ? "" : "s"}`;
const share = (part, use) => (use.total ? part / use.total : 0);

function bytes(value) {
  const power = value < 1024 ? 0 : Math.floor(Math.log2(value) / 10);
  return number(value / 1024 ** power) + ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei", "Zi"][power];
}

function someOf(names) {
  const more = names.length > 3 ? ` and ${number(names.length - 3)} more` : "";
  return names.slice(0, 3).join(", ") + more;
}

function* members(cpulist) {
  for (const part of cpulist ? cpulist.split(",") : []) {
    const [low, high = low] = part.split("-").map(Number);
    for (let cpu = low; cpu <= high; cpu++) yield cpu;
  }
}

function groupBy(entries, keyOf) {
  const groups = new Map();
  for (const entry of entries) {
    if (!groups.has(keyOf(entry))) groups.set(keyOf(entry), []);
    groups.get(keyOf(entry)).push(entry);
  }
  return groups;
}

// From blue through red to orange: green is for the shared pools.
function hue(name) {
  let hash = 7;
  for (const letter of name) hash = (hash * 131 + letter.codePointAt(0)) % 100003;
  return (190 + (hash % 220)) % 360;
}

function gauge(use, spell) {
  const parts = ["used", "stranded"].map((kind) => {
    const part = element("span", kind);
    part.style.width = `${100 * share(use[kind], use)}%`;
    return part;
  });
  const total = use.total === null ? ", no limit" : ` of ${spell(use.total)}`;
  const stranded = use.stranded ? `, ${spell(use.stranded)} stranded` : "";
  return [element("small", "", spell(use.used) + total + stranded), element("div", "bar", ...parts)];
}

// Thousands of machines would stall the browser, so lists grow a page at a time.
function paged(container, button, entries, draw) {
  let shown = 0;
  const showMore = () => {
    container.append(...entries.slice(shown, (shown += PAGE)).map(draw));
    button.hidden = shown >= entries.length;
    button.textContent = `Show more (${number(Math.max(entries.length - shown, 0))} left)`;
  };
  container.replaceChildren();
  button.onclick = showMore;
  showMore();
}

function drawSummary(placed, unplaced) {
  const tile = (label, figure, ...rest) =>
    element("div", "tile", label, element("strong", "", figure), ...rest);
  const percent = (use) => (use.total ? `${Math.round(100 * share(use.used, use))}%` : "–");
  const { stats, drain } = plan;
  const missing = element("small", unplaced.length ? "bad" : "", `${number(unplaced.length)} unplaced`);
  const offered = element("small", "", `of ${number(machineOf.length)}, by ${stats.strategy}`);
  const tiles = [
    tile("Instances placed", number(placed.length), missing),
    tile("Machines used", number(stats.nodes_used), offered),
    tile("CPU requested", percent(stats.cpu), ...gauge(stats.cpu, cpus)),
    tile("Memory requested", percent(stats.memory), ...gauge(stats.memory, bytes)),
  ];
  if (drain) {
    const moved = placed.filter((each) => each.moved_from).length;
    tiles.push(tile("Moved by the drain", number(moved), element("small", "", someOf(drain.nodes))));
  }
  document.getElementById("summary").append(...tiles);
}

function drawRefusals(unplaced) {
  const section = document.getElementById("refusals");
  const groups = [...groupBy(unplaced, (each) => each.message).values()];
  groups.sort((a, b) => b.length - a.length);
  section.hidden = !groups.length;
  paged(section.querySelector("tbody"), section.querySelector("button"), groups, (group) =>
    row(someOf(group.map((each) => each.name)), group[0].reason, group[0].message),
  );
}

function coreMap(node) {
  const owners = new Map();
  for (const [pool, list] of Object.entries(node.pools)) {
    const kind = pool === "share" || pool === "reserve" ? pool : "pool";
    if (pool !== "reclaim") for (const cpu of members(list)) owners.set(cpu, { kind, name: pool });
  }
  for (const { name, pool, workload, cpus: list } of node.work) {
    if (pool !== "dedicated") continue;
    for (const cpu of members(list)) owners.set(cpu, { kind: pool, name, workload });
  }
  const cell = (cpu) => {
    const { kind = "", name = "unused", workload } = owners.get(cpu) ?? {};
    const made = element("i", `cpu ${kind}`);
    made.title = `CPU ${cpu}: ${name}`;
    if (workload) made.style.setProperty("--hue", hue(workload));
    return made;
  };
  return node.layout.map(({ name, cores }) => {
    const drawn = cores.map((core) => element("span", "core", ...core.map(cell)));
    return element("div", "numa", element("small", "", name), element("div", "cores", ...drawn));
  });
}

function card(node) {
  const rows = node.work.map((each) =>
    row(each.name, each.pool, each.cpus || "paused", each.moved_from ? `from ${each.moved_from}` : ""),
  );
  const count = element("summary", "", `${rows.length} instance${rows.length === 1 ? "" : "s"}`);
  return element(
    "article",
    "card",
    element("header", "", element("h3", "", node.name), element("small", "", node.zone)),
    ...coreMap(node),
    ...gauge(node.cpu, cpus),
    ...gauge(node.memory, bytes),
    element("details", "", count, element("table", "", ...rows)),
  );
}

function drawMachines(placed) {
  const section = document.getElementById("machines");
  const [filter, order] = section.querySelectorAll("input, select");
  const work = groupBy(placed, (each) => each.node);
  const nodes = machineOf.map(([name, machine]) => ({
    ...plan.nodes[name],
    name,
    layout: machines[machine],
    work: work.get(name) ?? [],
  }));
  const most = (kind) => (node) =>
    Math.max(share(node.cpu[kind], node.cpu), share(node.memory[kind], node.memory));
  const measures = { listed: () => 0, fullest: most("used"), stranded: most("stranded") };
  const redraw = () => {
    const sought = filter.value.trim().toLowerCase();
    const has = (text) => text.toLowerCase().includes(sought);
    const measure = measures[order.value];
    const found = nodes.filter((n) => has(n.name) || has(n.zone) || n.work.some((w) => has(w.name)));
    found.sort((a, b) => measure(b) - measure(a));
    paged(section.querySelector(".cards"), section.querySelector("button"), found, card);
  };
  filter.oninput = order.onchange = redraw;
  redraw();
}

const named = (entries) => Object.entries(entries).map(([name, entry]) => ({ ...entry, name }));
const placed = named(plan.placed);
const unplaced = named(plan.unplaced);
drawSummary(placed, unplaced);
drawRefusals(unplaced);
drawMachines(placed);
