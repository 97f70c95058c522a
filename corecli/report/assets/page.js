// The page's state: filters, sorting, the runs to plot, and following a server.

const FILTERS = { framework: "Framework", model: "Model", devices: "Devices", status: "Status" };
const PLOTTED_AT_FIRST = 6;
const byId = (id) => document.getElementById(id);
const state = { filters: {}, picks: new Map(), sort: null };
let data;

function load(page) {
  data = JSON.parse(page.getElementById("data").textContent);
  byId("filters").hidden = data.runs.length < 2;
  byId("filters").replaceChildren(...Object.entries(FILTERS).map(([key, title]) => {
    const values = [...new Set(data.runs.map((run) => String(run[key] ?? "")))].filter(Boolean);
    values.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
    const options = values.map((value) => element("option", { value }, value));
    const select = element("select", { name: key }, element("option", { value: "" }, "all"), ...options);
    select.value = state.filters[key] ?? "";
    return element("label", {}, title, select);
  }));
  if (state.sort) sortRows();
  update();
}

function update() {
  const passes = (run) => Object.entries(state.filters).every(([key, value]) => !value || String(run[key]) === value);
  const visible = data.runs.filter(passes);
  // Until the reader chooses, the first group that is shown is plotted.
  const usual = visible.filter((run) => run.group === visible[0].group).slice(0, PLOTTED_AT_FIRST);
  const plotted = visible.filter((run) => state.picks.get(run.id) ?? usual.includes(run));
  // Verified curves coincide, so the lower lines are wider, and all stay in sight.
  plotted.forEach((run, index) => {
    run.colour = COLOURS[index % COLOURS.length];
    run.width = 1.4 + (plotted.length <= 4 ? 0.9 * (plotted.length - 1 - index) : 0);
  });
  const shown = new Map(visible.map((run) => [run.id, run]));
  for (const row of document.querySelectorAll("tr[data-run]")) {
    const run = shown.get(row.dataset.run), box = row.querySelector("input");
    row.hidden = !run;
    box.checked = plotted.includes(run);
    box.style.accentColor = box.checked ? run.colour : "";
  }
  for (const group of document.querySelectorAll(".group")) group.hidden = !group.querySelector("tr[data-run]:not([hidden])");
  byId("nothing").hidden = visible.length > 0 || data.runs.length === 0;
  state.plotted = plotted;
  redrawCurves();
  const pipelined = (runs) => runs.filter((run) => run.pipeline);
  drawPipelines(pipelined(plotted).length ? pipelined(plotted) : pipelined(visible).slice(0, 2));
  drawSweeps(visible);
  drawCollectors(plotted);
  drawDetails(plotted, byId("all-keys").checked);
}

function redrawCurves() {
  drawCurves(state.plotted, { smoothing: Number(byId("smoothing").value), logScale: byId("log-scale").checked });
}

// Within each group. A row without the figure comes last, whichever the direction.
function sortRows() {
  const { title, direction } = state.sort;
  for (const each of document.querySelectorAll(".group table")) {
    const headers = [...each.tHead.rows[0].cells], header = headers.find((cell) => cell.textContent === title);
    headers.forEach((cell) => cell.removeAttribute("aria-sort"));
    if (!header) continue;
    header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    const value = (row) => row.cells[header.cellIndex].dataset.value;
    const order = header.classList.contains("number") ? (a, b) => a - b : (a, b) => a.localeCompare(b);
    const rows = [...each.tBodies[0].rows].sort((a, b) => !value(a) - !value(b) || direction * order(value(a), value(b)));
    each.tBodies[0].append(...rows);
  }
}

async function follow() {
  const answer = await fetch(location.pathname, { headers: { "If-None-Match": data.version } }).catch(() => null);
  if (answer?.status === 200) {
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    for (const id of ["headline", "answer"]) byId(id).replaceChildren(...page.getElementById(id).childNodes);
    load(page);
  }
  setTimeout(follow, 2000);
}

byId("filters").addEventListener("change", ({ target }) => { state.filters[target.name] = target.value; update(); });
byId("answer").addEventListener("change", ({ target }) => { state.picks.set(target.closest("tr").dataset.run, target.checked); update(); });
byId("answer").addEventListener("click", ({ target }) => {
  if (target.tagName !== "BUTTON") return;
  const title = target.textContent;
  state.sort = { title, direction: state.sort?.title === title ? -state.sort.direction : 1 };
  sortRows();
});
byId("toggles").addEventListener("change", redrawCurves);
byId("all-keys").addEventListener("change", () => drawDetails(state.plotted, byId("all-keys").checked));
window.addEventListener("beforeprint", () => document.querySelectorAll(".plot:empty").forEach((plot) => plot.draw()));
load(document);
if (data.version) follow();
