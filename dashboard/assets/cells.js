// Cell renderers for the grids. They build elements and never markup, so that names stay text.
(() => {
  const make = (...parts) => React.createElement(...parts);
  const marks = {
    slower: ["▲", "bad"], faster: ["▼", "good"], same: ["=", "quiet"], unknown: ["?", "quiet"],
    added: ["+", "bad"], removed: ["−", "good"], ahead: ["▲", "good"], behind: ["▼", "bad"], level: ["=", "quiet"],
    suspect: ["!", "bad"], "at ceiling": ["✓", "good"], "not rated": ["", "quiet"], NO: ["×", "bad"],
    plan: ["●", "quiet"], outside: ["◆", "bad"],
  };

  window.dashAgGridComponentFunctions = {
    Link({ data, valueFormatted }) {
      const link = make(dash_core_components.Link, { href: data.href }, valueFormatted || "(unnamed)");
      return data.below ? make("span", { className: "stacked" }, link, make("small", null, data.below)) : link;
    },
    Lines: ({ data, valueFormatted }) =>
      data.url ? make("a", { href: data.url, target: "_blank", rel: "noreferrer" }, valueFormatted) : valueFormatted,
    Sol: ({ value, valueFormatted }) =>
      value === null
        ? valueFormatted
        : make("span", { className: "sol" },
            make("span", { className: "track" }, make("span", { className: "fill", style: { width: `${Math.min(value, 100)}%` } })),
            make("span", { className: "figure" }, valueFormatted)),
    Flags: ({ value, context }) =>
      make("span", null, ...value.split(",").filter(Boolean).map((flag) => make("span", { className: "flag", title: context.flags[flag] }, flag))),
    Mark: ({ value }) => {
      const [sign, tone] = Object.hasOwn(marks, value) ? marks[value] : ["", "plain"];
      return make("span", { className: `tone-${tone}` }, `${sign} ${value}`.trim());
    },
  };

  window.dashAgGridFunctions = {
    tooltip({ data, colDef }, index) {
      const text = data?.t[index];
      if (text === "?") return `Unknown${data.why ? `: ${data.why}` : ""}`;
      return colDef.cellRenderer === "Link" ? [text, data.below, data.tip].filter(Boolean).join("\n") : text;
    },
    rememberSort({ api, context, source }) {
      if (source !== "uiColumnSorted") return;
      const column = api.getColumnState().find((state) => state.sort);
      kperf.remember({ [`sort-${context.name}`]: column ? `${column.colId}:${column.sort}` : null });
    },
  };
})();
