// Keeps the URL and the controls in sync. A new view adds a history entry, and a refinement replaces the current one.
(() => {
  const address = (changes, path = location.pathname, search = location.search) => {
    const params = new URLSearchParams(search);
    for (const [key, value] of Object.entries(changes)) value === null ? params.delete(key) : params.set(key, value);
    return params.size ? `${path}?${params}` : path;
  };
  const pageName = () => location.pathname.split("/").pop();
  const current = () => Object.fromEntries(new URLSearchParams(location.search));

  // The tab remembers the last chosen run, rank and regime, so that they survive a visit to another page.
  const isAboutAStep = () => /^(overview|timeline|roofline|what-if|)$/.test(pageName());
  const kept = () => JSON.parse(sessionStorage.getItem("choices") ?? "{}");
  const keep = (choices) => sessionStorage.setItem("choices", JSON.stringify(choices));
  const isKept = (scope) => ["run", "version", "rank", "regime"].every((key) => scope[key] === kept()[key]);
  // These pages reopen as the user left them. Their defaults are not kept, because a new ingest changes those.
  const hasOwnChoices = () => /^(compare|history|runs|sql)$/.test(pageName());
  const keepOwn = (choices) => hasOwnChoices() && sessionStorage.setItem(`page-${pageName()}`, JSON.stringify(choices));
  const withKept = () => {
    const requested = current();
    const last = kept();
    if (isAboutAStep() && (!requested.run || isKept(requested))) return { ...last, ...requested };
    if (hasOwnChoices() && !location.search) return JSON.parse(sessionStorage.getItem(`page-${pageName()}`) ?? "{}");
    return pageName() === "ranks" && !requested.job && /^\d+$/.test(last.rank) ? { job: last.run } : {};
  };

  const remember = (changes, isDefault = false) => {
    const before = location.search;
    history.replaceState(null, "", address(changes));
    if (!isDefault && location.search !== before) keepOwn(current());
    if (isAboutAStep()) keep(current());
    for (const link of document.querySelectorAll("a.download")) link.href = address(changes, link.pathname, link.search);
  };

  // Every visit renders its page again, even at the same URL, because the database may have changed.
  let visits = 0;
  const visit = (requested = location.search) => { // `requested` is the search without the remembered choices
    keepOwn(current());
    return { path: location.pathname, search: location.search, requested, number: ++visits };
  };
  const show = (requested) => dash_clientside.set_props("visit", { data: visit(requested) });
  const go = (url) => {
    history.pushState(null, "", url);
    show();
  };
  addEventListener("popstate", () => show());
  addEventListener("_dashprivate_pushstate", () => { // dcc.Link sends this
    const requested = location.search;
    history.replaceState(null, "", address(withKept()));
    show(requested);
  });

  // A page that failed to load must not leave the last one's figures under the new one's name.
  const plainFetch = window.fetch;
  window.fetch = async (resource, ...rest) => {
    if (!String(resource).includes("_dash-update-component")) return plainFetch(resource, ...rest);
    let response;
    try {
      return (response = await plainFetch(resource, ...rest));
    } finally {
      document.body.classList.toggle("lost", !response?.ok);
    }
  };

  // Dash's polyfill replaces it with a slow one, which Plotly calls several times for each point.
  String.prototype.trim = nativeTrim;

  const hex = (text) => Array.from(new TextEncoder().encode(text), (byte) => byte.toString(16).padStart(2, "0")).join("");

  window.kperf = { ...window.kperf, remember, go };
  window.dash_clientside = Object.assign(window.dash_clientside || {}, {
    kperf: {
      start() {
        // The scripts for plots and grids are large and load on first use. A hidden component starts that while the server works.
        const page = pageName();
        const unseen = [];
        if (/^(roofline|ranks|check|compare|history|implementations|experiments|measurement)$/.test(page))
          unseen.push({ namespace: "dash_core_components", type: "Graph", props: {} });
        if (/^(check|what-if|runs|sql|)$/.test(page)) unseen.push({ namespace: "dash_ag_grid", type: "AgGrid", props: {} });
        const children = { namespace: "dash_html_components", type: "Div", props: { hidden: true, children: unseen } };
        dash_clientside.set_props("page", { children }); // the page takes their place before they are drawn
        return visit();
      },
      pin({ visit, params, scope, forget }) {
        if (visit !== visits) return;
        if (forget) hasOwnChoices() ? keepOwn({}) : keep({});
        remember(params, true);
        if (isAboutAStep()) keep(scope.run ? current() : {});
        else if (scope.run && (pageName() === "ranks" ? !kept().run : !isKept(scope))) keep(scope);
      },
      pick() {
        // Dash also calls this when a page is drawn; only a value other than the drawn one is a choice.
        const chosen = dash_clientside.callback_context.inputs_list[0].find(({ id, value }) => hex(value ?? "") !== id.was);
        if (!chosen) return;
        if (chosen.id.param === "job") keep({}); // so that the pages about a step follow it
        const isHarmless = chosen.id.keeps.split(" ").includes(`x${hex(chosen.value ?? "")}`);
        const dropped = isHarmless ? [] : chosen.id.resets.split(" ").map((key) => [key, null]);
        go(address({ ...Object.fromEntries(dropped), [chosen.id.param]: chosen.value || null }));
      },
      search(text, grids) {
        remember({ q: text || null });
        return grids.map((grid) => (grid.context.searched ? { ...grid, quickFilterText: text } : dash_clientside.no_update));
      },
      open(clicks) {
        const target = clicks.find(Boolean)?.points[0].customdata; // an address
        if (!target) return;
        go(target);
        scrollTo(0, 0);
      },
      whatIf(rows, target, findings) {
        if (Array.isArray(rows)) remember({ rows: rows.map((row) => row.key).join(","), sol: target });
        remember({ findings: findings?.join(",") || null, highlight: null });
      },
      tick(findings) {
        remember({ findings: findings.join(",") || null, highlight: null });
      },
      timeline(data) {
        kperf.drawTimeline(data);
        return true; // the tooltip is hidden
      },
    },
  });

  document.addEventListener("click", (event) => event.target.id === "retry" && show());
  document.addEventListener("submit", (event) => {
    event.preventDefault();
    const fields = Object.fromEntries(new FormData(event.target));
    for (const box of event.target.querySelectorAll("input[type=checkbox]:checked")) fields[box.value] = "1";
    go(address(fields, event.target.getAttribute("action"), ""));
  });
  document.addEventListener("input", ({ target }) => target.name === "query" && keepOwn({ query: target.value }));
  document.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form?.requestSubmit();
  });
})();
