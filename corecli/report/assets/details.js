// The plotted runs' keys side by side, and the command behind each.

function drawDetails(runs, allKeys) {
  const holder = section("details", runs.length);
  const commands = runs.flatMap((run) => [
    element("h3", {}, run.label),
    element("pre", {}, run.command ?? "No command is known."),
    ...run.warnings.map((text) => element("p", { className: "warning" }, text)),
  ]);
  for (const [part, title] of [["workload", "Workload"], ["environment", "Environment"]]) {
    const keys = [...new Set(runs.flatMap((run) => Object.keys(run[part])))].sort();
    const rows = keys.flatMap((key) => {
      const values = runs.map((run) => (key in run[part] ? asText(run[part][key]) : ""));
      const differs = new Set(values).size > 1;
      if (!(differs || allKeys || runs.length === 1) || values.every((text) => ["", "{}", "[]"].includes(text))) return [];
      const cells = values.map((text) => element("td", {}, text));
      return [element("tr", { className: differs ? "differs" : "" }, element("th", {}, key), ...cells)];
    });
    const body = rows.length ? table(["", ...runs.map((run) => run.label)], rows) : element("p", { className: "detail" }, "Nothing differs.");
    holder.append(element("div", { className: "card" }, element("h3", {}, title), body));
  }
  holder.append(element("div", { className: "card" }, ...commands));
}
