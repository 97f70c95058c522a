// Builders of elements and charts. Text from results only ever becomes a text node.
"use strict";

const COLOURS = ["#2563b8", "#d9730d", "#1a8a5a", "#b5398f", "#6b4fc8", "#0e8a9e", "#8a6d1a", "#5b6675"];

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child !== null && child !== undefined));
  return made;
}

// Plotly reads a few tags in names and labels.
function plain(text) {
  return String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function table(headers, rows) {
  const head = element("tr", {}, ...headers.map((text) => element("th", {}, text)));
  const body = element("tbody", {}, ...rows);
  return element("div", { className: "scroll" }, element("table", {}, element("thead", {}, head), body));
}

// Empties a section, and shows it only if it will have something in it.
function section(id, wanted) {
  const found = document.getElementById(id);
  const holder = found.querySelector(":scope > .charts, :scope > .items");
  holder.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  holder.replaceChildren();
  found.hidden = !wanted;
  return holder;
}

// Draws once the chart is near the screen, so that a page of many charts opens at once.
const waiting = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting || !target.isConnected) waiting.unobserve(target);
    if (isIntersecting && target.isConnected) target.draw();
  }
}, { rootMargin: "900px" });

function chart(holder, name, title, traces, { x = {}, y = {}, note = null, ...more } = {}) {
  const plot = element("div", { className: "plot" });
  plot.dataset.chart = name;
  holder.append(element("div", { className: "card" }, element("h3", {}, title, note && element("small", {}, note)), plot));
  const axis = { gridcolor: "#eef0f4", zeroline: false, automargin: true, exponentformat: "SI" };
  const layout = {
    margin: { l: 10, r: 14, t: 8, b: 10 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#5b6675" },
    showlegend: false,
    legend: { orientation: "h", yanchor: "bottom", y: 1.02 },
    xaxis: { ...axis, ...x, title: { text: x.title, standoff: 6 } },
    yaxis: { ...axis, ...y },
    ...more,
  };
  const buttons = [["toImage", "resetScale2d"]];
  plot.draw = () => Plotly.newPlot(plot, traces, layout, { responsive: true, displaylogo: false, modeBarButtons: buttons });
  waiting.observe(plot);
}

function line(run, series, more = {}) {
  return {
    ...series,
    name: plain(run.label),
    meta: { run: run.id },
    mode: series.x.length < 8 ? "lines+markers" : "lines",
    line: { color: run.colour, width: run.width },
    ...more,
  };
}
