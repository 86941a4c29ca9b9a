// Builds and updates elements. A string always becomes text, never markup.

/**
 * @typedef {Node | string | number | false | null | undefined} Piece
 * @typedef {Piece | Content[]} Content
 * @typedef {Record<string, string | number | boolean | undefined | ((event: any) => unknown)>} Attributes
 */

/** All that changes from one page to the next. */
export const page = /** @type {HTMLElement} */ (document.getElementById("page"));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes A function is a handler, and `false` leaves the attribute out
 * @param {Content[]} content
 */
export function h(tag, attributes = {}, ...content) {
  return fill(document.createElement(tag), attributes, content);
}

/** @param {keyof SVGElementTagNameMap} tag @param {Attributes} attributes @param {Content[]} content */
export function svg(tag, attributes = {}, ...content) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, content);
}

/**
 * Gives `parent` this content, keeping the elements that are already there, so that a refresh takes
 * away neither the focus nor a selection. An element is not reused for another `data-key`. Of its
 * handlers only `onclick` is renewed.
 * @param {Element} parent
 * @param {Content[]} content
 */
export function update(parent, ...content) {
  const [before, after] = [[...parent.childNodes], nodesOf(content)];
  after.forEach((node, index) => {
    if (index < before.length) renew(before[index], node);
    else parent.append(node);
  });
  before.slice(after.length).forEach((node) => node.remove());
}

/** @param {ChildNode} old @param {Node} next */
function renew(old, next) {
  if (old instanceof Text && next instanceof Text) {
    if (old.data !== next.data) old.data = next.data;
  } else if (old instanceof Element && next instanceof Element && isSameThing(old, next)) {
    for (const name of old.getAttributeNames()) {
      if (!next.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of next.attributes) {
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    if (old instanceof HTMLElement && next instanceof HTMLElement) old.onclick = next.onclick;
    update(old, ...next.childNodes);
  } else {
    old.replaceWith(next);
  }
}

/** @param {Element} one @param {Element} other */
function isSameThing(one, other) {
  return (
    one.tagName === other.tagName && one.getAttribute("data-key") === other.getAttribute("data-key")
  );
}

/**
 * @template {Element} Filled
 * @param {Filled} element
 * @param {Attributes} attributes
 * @param {Content[]} content
 */
function fill(element, attributes, content) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Reflect.set(element, name, value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value !== undefined) element.setAttribute(name, String(value));
  }
  element.append(...nodesOf(content));
  return element;
}

/** @param {Content} content @returns {Node[]} */
function nodesOf(content) {
  if (Array.isArray(content)) return content.flatMap(nodesOf);
  if (content instanceof Node) return [content];
  return content || content === 0 ? [new Text(String(content))] : [];
}
