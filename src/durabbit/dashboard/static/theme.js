// Runs before the first paint, so that a dark page never flashes.

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("durabbit-theme") ?? "";

addEventListener("DOMContentLoaded", () => {
  const button = document.getElementById("theme");
  button.hidden = false;
  button.addEventListener("click", () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
    root.dataset.theme = next === system ? "" : next;
    localStorage.setItem("durabbit-theme", root.dataset.theme);
  });
});
