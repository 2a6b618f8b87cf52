// Light, dark, or whichever the system uses.

const KEY = "greenroom theme";
const THEMES = ["Auto", "Light", "Dark"];

export function bindTheme(button) {
  let place = Math.max(0, THEMES.indexOf(localStorage.getItem(KEY)));
  const apply = () => {
    document.documentElement.dataset.theme = THEMES[place].toLowerCase();
    button.textContent = `Theme: ${THEMES[place]}`;
  };
  button.onclick = () => {
    place = (place + 1) % THEMES.length;
    localStorage.setItem(KEY, THEMES[place]);
    apply();
  };
  apply();
}
