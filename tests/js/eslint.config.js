import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  { languageOptions: { globals: globals.nodeBuiltin }, rules: { eqeqeq: "error" } },
  {
    files: ["control-plane/console/**", "examples/*/page/**", "tests/browser/**"],
    languageOptions: { globals: globals.browser },
  },
  { files: ["**/bun-*.js"], languageOptions: { globals: { Bun: "readonly" } } },
];
