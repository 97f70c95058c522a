// The charts by step, and the collectors' by time.

const CURVES = [
  ["loss", "Loss", "loss"],
  ["perplexity", "Perplexity", "loss"],
  ["grad_norm", "Gradient norm", "grad_norm"],
  ["lr", "Learning rate", "lr"],
  ["throughput", "Tokens/s per device", "tokens_per_second_per_device"],
  ["eval_loss", "Evaluation loss", "eval_loss"],
];
// Left alone, plotly draws a constant between -1 and 1, where a rate looks like 0.
const FROM_ZERO = ["lr", "throughput"];
const SHADES = { warmup: "#dfe3e9", skipped: "#fbe0b3" };
const SMALLEST_GAP = 1e-9;

// An exponential moving average, without its bias towards 0 at the start.
function smoothed(values, weight) {
  let sum = 0, total = 0;
  return values.map((value) => {
    if (value === null) { sum = total = 0; return null; }
    sum = sum * weight + value;
    total = total * weight + 1;
    return sum / total;
  });
}

function shading(runs) {
  const shapes = new Map();
  const tall = { yref: "paper", y0: 0, y1: 1, layer: "below" };
  for (const run of runs) {
    for (const [kind, fillcolor] of Object.entries(SHADES)) {
      for (const [first, last] of run.bands[kind]) {
        const band = { type: "rect", name: kind, x0: first - 0.5, x1: last + 0.5, fillcolor, opacity: 0.6 };
        shapes.set(`${kind} ${first} ${last}`, { ...tall, ...band, line: { width: 0 } });
      }
    }
    const step = run.not_finite_from;
    if (step !== undefined) {
      const label = { text: "not finite", font: { color: "#b3261e", size: 10 } };
      shapes.set(`broken ${step}`, { ...tall, type: "line", x0: step, x1: step, label, line: { color: "#b3261e", dash: "dot", width: 1 } });
    }
  }
  return [...shapes.values()];
}

function drawCurves(runs, { smoothing, logScale }) {
  const holder = section("curves", runs.length);
  document.getElementById("legend").replaceChildren(...runs.map((run) => {
    const swatch = element("i");
    swatch.style.background = run.colour;
    return element("span", {}, swatch, run.label);
  }));
  for (const [name, title, signal] of CURVES) {
    const traces = runs.filter((run) => run.series[signal]).flatMap((run) => {
      let { x, y } = run.series[signal];
      if (name === "perplexity") y = y.map((loss) => (loss === null || loss > 700 ? null : Math.exp(loss)));
      if (!smoothing || name === "lr") return [line(run, { x, y })];
      // The raw curve stays behind, so that smoothing hides no spike.
      const raw = line(run, { x, y }, { opacity: 0.2, hoverinfo: "skip", meta: { raw: run.id } });
      return [raw, line(run, { x, y: smoothed(y, smoothing) })];
    });
    const y = { type: logScale ? "log" : "linear", rangemode: FROM_ZERO.includes(name) ? "tozero" : "normal" };
    if (name === "lr") y.exponentformat = "e";
    const note = name === "throughput" && runs.some((run) => run.repeated) ? "The first repeat; the table counts them all." : null;
    if (traces.length) chart(holder, name, title, traces, { x: { title: "step" }, y, note, shapes: shading(runs) });
  }
  drawDifferences(holder, runs.filter((run) => run.difference));
}

function drawDifferences(holder, runs) {
  const limits = new Map(runs.map((run) => [JSON.stringify(run.difference.limit), run.difference.limit]));
  const traces = [
    ...runs.map((run) => {
      const { x, y } = run.difference.gap;
      return line(run, { x, y: y.map((gap) => Math.max(gap, SMALLEST_GAP)) });
    }),
    ...[...limits.values()].map((limit) => ({ ...limit, name: "tolerance", mode: "lines", line: { color: "#b3261e", dash: "dash", width: 1.2 } })),
  ];
  const note = "Dashed: the tolerance. A difference of 0 is drawn at 1e-9.";
  const axes = { x: { title: "step" }, y: { type: "log", exponentformat: "e" } };
  if (runs.length) chart(holder, "difference", "Loss difference from the baseline", traces, { ...axes, note });
}

function drawCollectors(runs) {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.collected)))].sort();
  const holder = section("collectors", names.length);
  for (const name of names) {
    const traces = runs.filter((run) => run.collected[name]).map((run) => line(run, run.collected[name]));
    chart(holder, name, name, traces, { x: { title: "seconds" }, y: { rangemode: "tozero" } });
  }
}
