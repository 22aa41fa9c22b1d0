// Colours for the comments, strings, numbers and keywords that common languages share.

import { element } from "./dom.js";

const KEYWORDS = `and as async await break case catch class const continue def defer do done elif else
  enum except export extends false False fi finally fn for from func function if impl import in
  interface is lambda let match mut new nil None not null or package pass private pub public raise
  return static struct switch then throw true True try type use var void while with yield`;
const REST = [
  /(?<string>""".*?(?:"""|$)|"(?:\\.|[^"\\\n]){0,2000}"|'(?:\\.|[^'\\\n]){0,2000}')/.source,
  /(?<number>\b\d[\w.]*)/.source,
  `(?<keyword>\\b(?:${KEYWORDS.split(/\s+/).join("|")})\\b)`,
].join("|");
const LANGUAGES = [
  [/^(py|python|sh|bash|shell|zsh|rb|ruby|ya?ml|toml|r)$/i, /(?<!\S)#[^\n]*/],
  [/^([jt]sx?|(java|type)?script|json|java|c|cpp|c\+\+|cs|csharp|go|rust|kotlin|swift|php)$/i, /\/\/[^\n]*|\/\*.*?(?:\*\/|$)/],
].map(([names, comment]) => [names, new RegExp(`(?<comment>${comment.source})|${REST}`, "gs")]);

export function highlight(text, language) {
  const [, tokens] = LANGUAGES.find(([names]) => names.test(language)) ?? [];
  const nodes = [];
  let at = 0;
  for (const { 0: token, index, groups } of tokens ? text.matchAll(tokens) : []) {
    const className = Object.keys(groups).find((name) => groups[name]);
    nodes.push(text.slice(at, index), element("span", { className }, [token]));
    at = index + token.length;
  }
  return [...nodes, text.slice(at)];
}
