// A card for each pipelined run: its stages, its schedule, and its layout against others.

const PHASES = { forward: "#7fb0ea", backward: "#2563b8", optimizer: "#1a8a5a", idle: "#dfe3e9" };

function drawPipelines(pipelined) {
  const holder = section("pipelines", pipelined.length);
  for (const run of pipelined) {
    const { stages, timeline, layouts, bottleneck_rank: bottleneck } = run.pipeline;
    const charts = element("div", { className: "charts" });
    const rows = layouts.map(([title, layout, efficiency, seconds]) => {
      const cells = [title, layout, `${(100 * efficiency).toFixed(1)}%`, seconds === null ? "" : `${(1e3 * seconds).toFixed(1)} ms`];
      return element("tr", {}, ...cells.map((text) => element("td", {}, text)));
    });
    holder.append(element("div", { className: "card" },
      element("h3", {}, run.label),
      element("p", { className: "detail" }, `The bottleneck is stage ${bottleneck}.`),
      table(["", "Layout", "Efficiency", "Step"], rows),
      charts));

    const names = stages.map((stage) => `stage ${stage.pipeline_rank}`);
    const bars = { type: "bar", orientation: "h", y: names };
    const y = { autorange: "reversed" };
    const phases = Object.entries(PHASES).map(([name, color]) => (
      { ...bars, name, marker: { color }, x: stages.map((stage) => 1e3 * (stage[`${name}_seconds`] ?? 0)) }));
    const legend = { orientation: "h", yanchor: "bottom", y: 1.02, traceorder: "normal" };
    chart(charts, "stages", "Time in a step", phases, { x: { title: "ms" }, y, barmode: "stack", showlegend: true, legend });
    if (stages.every((stage) => stage.peak_memory_bytes)) {
      const memory = { ...bars, marker: { color: PHASES.backward }, x: stages.map((stage) => stage.peak_memory_bytes / 2 ** 30) };
      chart(charts, "stage-memory", "Peak memory", [memory], { x: { title: "GiB" }, y });
    }
    if (timeline) {
      const traces = ["forward", "backward"].map((name, kind) => {
        const passes = timeline.filter((pass) => pass[1] === kind);
        return {
          ...bars, name,
          y: passes.map((pass) => names[pass[0]]),
          base: passes.map((pass) => 1e3 * pass[3]),
          x: passes.map((pass) => 1e3 * (pass[4] - pass[3])),
          text: passes.map((pass) => String(pass[2] + 1)),
          textposition: "inside", insidetextanchor: "middle", textangle: 0,
          marker: { color: PHASES[name], line: { color: "#fff", width: 1 } },
        };
      });
      chart(charts, "timeline", "Schedule, simulated from these times", traces, { x: { title: "ms" }, y, barmode: "overlay" });
    }
  }
}
