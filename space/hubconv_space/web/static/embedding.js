// Fits the page into the Hub's frame around a Space. It runs before anything is drawn.
{
  // The Hub names its theme only in the first address that it loads.
  let theme = new URLSearchParams(location.search).get("__theme");
  try {
    theme ??= sessionStorage.getItem("theme");
    sessionStorage.setItem("theme", theme ?? "");
  } catch {
    // Some browsers give a framed page no storage.
  }
  if (theme === "light" || theme === "dark") {
    document.documentElement.style.colorScheme = theme;
  }
  // The Hub expects Gradio's own page, which grows instead of scrolling.
  parent.postMessage({ type: "SET_SCROLLING", enabled: true }, "*");
}
