// Cell renderers for the grids. They build elements and never markup, so that names stay text.
(() => {
  const make = (...parts) => React.createElement(...parts);
  const marks = {
    slower: ["▲", "bad"], faster: ["▼", "good"], same: ["=", "quiet"], unknown: ["?", "quiet"],
    added: ["+", "bad"], removed: ["−", "good"], ahead: ["▲", "good"], behind: ["▼", "bad"], level: ["=", "quiet"],
    suspect: ["!", "bad"], "at ceiling": ["✓", "good"], "not rated": ["", "quiet"], NO: ["×", "bad"],
    wrong: ["×", "bad"], crashed: ["×", "bad"],
    plan: ["●", "quiet"], outside: ["◆", "bad"],
  };

  // When a name is too long, the prefix that it shares with another name is hidden first.
  const cut = (text, at) =>
    at ? make("span", { className: "cut" }, make("span", null, text.slice(0, at)), make("span", null, text.slice(at))) : text;

  // A search word that occurs only in the tooltip is shown with its context.
  const hiddenMatch = (data, api) => {
    const shown = [...data.t, data.below].join("\n").toUpperCase();
    const word = (api.getGridOption("quickFilterText") || "").toUpperCase().split(" ").find((term) => !shown.includes(term));
    const at = word && data.tip ? data.tip.toUpperCase().indexOf(word) : -1;
    if (at < 0) return null;
    const end = at + word.length;
    return make("small", null, `…${data.tip.slice(Math.max(at - 6, 0), at)}`, make("mark", null, data.tip.slice(at, end)), data.tip.slice(end, end + 40));
  };

  window.dashAgGridComponentFunctions = {
    Name: ({ data, colDef, valueFormatted }) => cut(valueFormatted, data.cuts[colDef.colId]),
    Wrapped: ({ valueFormatted }) => make("span", { className: "stacked wrapped" }, valueFormatted),
    Link({ data, colDef, valueFormatted, api }) {
      const link = make(dash_core_components.Link, { href: data.href }, cut(valueFormatted || "(unnamed)", data.cuts[colDef.colId]));
      const below = hiddenMatch(data, api) || (data.below && make("small", null, cut(data.below, data.cuts.below)));
      return below ? make("span", { className: "stacked" }, link, below) : link;
    },
    Lines: ({ data, valueFormatted }) =>
      data.url ? make("a", { href: data.url, target: "_blank", rel: "noreferrer" }, valueFormatted) : valueFormatted,
    Sol: ({ value, valueFormatted }) =>
      value === null
        ? valueFormatted
        : make("span", { className: "sol" },
            make("span", { className: "track" }, make("span", { className: "fill", style: { width: `${Math.min(value, 100)}%` } })),
            make("span", { className: "figure" }, valueFormatted)),
    Flags: ({ valueFormatted: value, context }) =>
      make("span", null, ...value.split(",").filter(Boolean).map((flag) => make("span", { className: "flag", title: context.flags[flag] }, flag))),
    Mark: ({ valueFormatted: value }) => {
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
    showFound({ api, context }) {
      api.refreshCells({ force: true });
      const total = document.getElementById(`count-${context.name}`)?.dataset.all;
      const shown = api.getDisplayedRowCount();
      const children = shown === api.getGridOption("rowData").length ? total : `${shown.toLocaleString("en")} of ${total}`;
      if (total) dash_clientside.set_props(`count-${context.name}`, { children });
    },
    openOnEnter({ event, data }) {
      if (event.key === "Enter" && data?.href) kperf.go(data.href);
    },
    rememberSort({ api, context, source }) {
      if (source !== "uiColumnSorted") return;
      const sorted = api.getColumnState().filter((state) => state.sort).sort((one, other) => one.sortIndex - other.sortIndex);
      kperf.remember({ [`sort-${context.name}`]: sorted.map(({ colId, sort }) => `${colId}:${sort}`).join(",") || null });
    },
  };
})();
