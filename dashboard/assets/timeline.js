// Draws a sample step on a canvas. Slices that share a pixel are drawn once, so the cost depends on the width.
(() => {
  const ROW = 20, CURVE = 46, AXIS = 24, HEAD = 22; // heights in pixels
  const MIN_SPAN_US = 0.5; // the span of the closest zoom

  const duration = (us) => (Math.abs(us) >= 1e3 ? `${+(us / 1e3).toFixed(3)} ms` : `${+us.toFixed(3)} µs`);
  const amount = ({ unit }, value) => `${value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 })} ${unit}`;
  const firstEndingAfter = ({ start, time }, moment) => {
    let [low, high] = [0, start.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      start[middle] + time[middle] < moment ? (low = middle + 1) : (high = middle);
    }
    return low;
  };

  function attach(canvas, data) {
    const context = canvas.getContext("2d"), tip = document.getElementById("timeline-tip");
    const [first, last] = data.extent;
    // A zoom belongs to the step that it was made in. In another, it could show nothing.
    const [savedFrom, savedTo, savedStep = data.step] = (new URLSearchParams(location.search).get("zoom") || "").split(",").map(Number);
    const isZoomed = savedStep === data.step && Math.max(savedFrom, first) < Math.min(savedTo, last);
    let [from, to] = isZoomed ? [Math.max(savedFrom, first), Math.min(savedTo, last)] : data.extent;
    let height = AXIS, pending = false, drag = null, saving;
    data.tracks.forEach((track, index) => {
      track.opens = track.section !== data.tracks[index - 1]?.section;
      track.top = height += track.opens ? HEAD : 0;
      height += track.height = track.value ? CURVE : ROW;
    });
    const gutter = () => (canvas.clientWidth < 600 ? 64 : 92);
    const scale = () => (canvas.clientWidth - gutter()) / (to - from);
    const momentAt = (x) => from + (x - gutter()) / scale();

    function drawAxis(soft, line) {
      const rough = 110 / scale(), power = 10 ** Math.floor(Math.log10(rough));
      const step = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
      for (let moment = Math.ceil(from / step) * step; moment < to; moment += step) {
        const x = gutter() + (moment - from) * scale();
        context.fillStyle = line;
        context.fillRect(x, AXIS - 4, 1, height);
        context.fillStyle = soft;
        if (x + 50 < canvas.clientWidth) context.fillText(duration(moment), x + 3, AXIS / 2);
      }
    }

    function drawTrack(track, soft) {
      const left = gutter(), right = canvas.clientWidth, perUs = scale();
      let drawn = -1, drawnMarked = -1;
      for (let i = firstEndingAfter(track, from); i < track.start.length && track.start[i] < to; i++) {
        const x = Math.max(left + (track.start[i] - from) * perUs, left);
        const end = Math.min(left + (track.start[i] + track.time[i] - from) * perUs, right);
        const look = data.looks[track.look[i]];
        if (end <= (look.marked ? drawnMarked : drawn)) continue;
        const width = Math.max(end - x - (end - x > 4 ? 1 : 0), 1);
        drawn = x + width;
        if (look.marked) drawnMarked = drawn;
        const isDimmed = data.dims && !look.marked && !look.keeps;
        context.globalAlpha = isDimmed ? 0.25 : 1;
        context.fillStyle = look.colour;
        context.fillRect(x, track.top + 1, width, ROW - 2);
        if (width > 28) {
          context.globalAlpha = 1;
          context.fillStyle = isDimmed ? soft : look.ink;
          context.fillText((look.caption ?? look.name).slice(0, (width - 6) / 6.4), x + 3, track.top + ROW / 2 + 1, width - 6);
        }
      }
      context.globalAlpha = 1;
    }

    // Values that share a pixel are drawn over each other, so the highest shows.
    function drawCurve(track, soft, line) {
      const left = gutter(), perUs = scale(), bottom = track.top + CURVE - 2;
      context.fillStyle = line;
      context.fillRect(left, track.top + 4, canvas.clientWidth, 1);
      context.fillRect(left, bottom, canvas.clientWidth, 1);
      context.fillStyle = track.colour;
      for (let i = firstEndingAfter(track, from); i < track.start.length && track.start[i] < to; i++) {
        const x = Math.floor(Math.max(left + (track.start[i] - from) * perUs, left));
        const end = Math.min(left + (track.start[i] + track.time[i] - from) * perUs, canvas.clientWidth);
        context.fillRect(x, bottom, Math.max(Math.ceil(end - x), 1), (-(CURVE - 6) * track.value[i]) / track.most);
      }
      context.fillStyle = soft;
      context.fillText(`0–${amount(track, track.most)}`, 0, track.top + ROW + 6, left - 6);
    }

    function draw() {
      pending = false;
      const ratio = devicePixelRatio, style = getComputedStyle(canvas);
      canvas.style.height = `${height + 4}px`;
      [canvas.width, canvas.height] = [canvas.clientWidth * ratio, (height + 4) * ratio];
      context.scale(ratio, ratio);
      context.textBaseline = "middle";
      context.font = `11px ${style.fontFamily}`;
      drawAxis(style.color, style.borderTopColor);
      data.tracks.forEach((track, index) => {
        track.value ? drawCurve(track, style.color, style.borderTopColor) : drawTrack(track, style.color);
        context.fillStyle = style.color;
        const end = gutter() + (data.ends[track.section] - from) * scale();
        if (end > gutter()) context.fillRect(end - 1, track.top, 2, ROW);
        if (track.opens || track.name !== data.tracks[index - 1].name) context.fillText(track.name, 0, track.top + ROW / 2, gutter() - 6);
        if (track.opens) {
          context.font = `650 12px ${style.fontFamily}`;
          context.fillText(data.sections[track.section], 0, track.top - HEAD / 2 + 2);
          context.font = `11px ${style.fontFamily}`;
        }
      });
      canvas.dataset.shown = `${from},${to}`;
    }

    function redraw() {
      if (!pending) requestAnimationFrame(draw);
      pending = true;
    }

    function view(start, span) {
      span = Math.min(Math.max(span, MIN_SPAN_US), last - first);
      from = Math.min(Math.max(start, first), last - span);
      to = from + span;
      redraw();
      clearTimeout(saving);
      const zoom = span < last - first ? `${from.toFixed(3)},${to.toFixed(3)},${data.step}` : null;
      saving = setTimeout(() => canvas.isConnected && kperf.remember({ zoom }), 200);
    }

    function zoom(factor, about = (from + to) / 2) {
      const span = Math.max((to - from) * factor, MIN_SPAN_US);
      view(about - ((about - from) * span) / (to - from), span);
    }

    function sliceAt({ offsetX, offsetY }) {
      const track = data.tracks.find(({ top, height }) => top <= offsetY && offsetY < top + height);
      if (!track || offsetX < gutter()) return null;
      const moment = momentAt(offsetX), slack = 2 / scale();
      let i = firstEndingAfter(track, moment);
      if (!(track.start[i] <= moment)) i = firstEndingAfter(track, moment - slack);
      if (!(track.start[i] <= moment + slack)) return null;
      const look = track.value ? { name: `${track.name}: ${amount(track, track.value[i])}`, lines: [] } : data.looks[track.look[i]];
      return { ...look, start: track.start[i], time: track.time[i] };
    }

    function hover(event) {
      const slice = drag?.moved ? null : sliceAt(event);
      canvas.style.cursor = slice?.href ? "pointer" : "grab";
      tip.hidden = !slice;
      if (!slice) return;
      tip.textContent = [slice.name, `${duration(slice.time)}, from ${duration(slice.start)}`, ...slice.lines].join("\n");
      tip.style.left = `${Math.max(Math.min(event.offsetX + 14, canvas.clientWidth - tip.offsetWidth), 0)}px`;
      tip.style.top = `${event.offsetY + 16}px`;
    }

    canvas.onwheel = (event) => {
      const pixels = event.deltaMode ? 16 : 1, isSideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
      if (!(isSideways || event.ctrlKey || event.metaKey)) return; // the page scrolls
      event.preventDefault();
      if (isSideways) view(from + (event.deltaX * pixels) / scale(), to - from);
      else zoom(Math.exp((event.deltaY * pixels) / 400), momentAt(event.offsetX));
    };
    canvas.onpointerdown = (event) => {
      if (event.button || event.ctrlKey) return; // a context menu
      drag = { x: event.clientX, from, moved: false };
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      if (drag && (drag.moved ||= Math.abs(event.clientX - drag.x) > 3)) view(drag.from - (event.clientX - drag.x) / scale(), to - from);
      hover(event);
    };
    canvas.onpointerup = (event) => {
      const href = drag && !drag.moved && sliceAt(event)?.href;
      drag = null;
      if (href) kperf.go(href);
    };
    canvas.onpointercancel = () => (drag = null);
    canvas.onpointerleave = () => (tip.hidden = true);
    const actions = {
      "+": () => zoom(0.5), "-": () => zoom(2), 0: () => view(first, Infinity),
      ArrowLeft: () => view(from - (to - from) / 4, to - from), ArrowRight: () => view(from + (to - from) / 4, to - from),
    };
    canvas.onkeydown = ({ key }) => actions[key]?.();
    for (const button of document.querySelectorAll("button.zoom")) button.onclick = actions[button.value];
    new ResizeObserver(redraw).observe(canvas);
    new MutationObserver(redraw).observe(document.documentElement, { attributes: true }); // the theme
  }

  // Dash hands over the data before it has drawn the canvas, or while the last page's is still there.
  function drawTimeline(data, tries = 600) {
    const canvas = document.querySelector(`canvas[data-key="${data.key}"]`);
    if (canvas) attach(canvas, data);
    else if (tries) requestAnimationFrame(() => drawTimeline(data, tries - 1));
  }

  window.kperf = { ...window.kperf, drawTimeline };
})();
