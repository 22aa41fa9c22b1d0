// Building and updating nodes. A string only ever becomes a text node.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export function button(label, onclick, className = "") {
  return element("button", { type: "button", onclick, className }, [label]);
}

// Nodes that have not changed stay, and with them the reader's selection and focus.
export function patch(parent, nodes) {
  const old = [...parent.childNodes];
  nodes.forEach((node, index) => {
    if (!old[index]) parent.append(node);
    else if (!old[index].isEqualNode(node)) old[index].replaceWith(node);
  });
  for (const node of old.slice(nodes.length)) node.remove();
}

export function copyButton(getText) {
  return button("Copy", async ({ currentTarget: self }) => {
    self.textContent = (await copy(getText())) ? "Copied" : "Cannot copy";
    self.focus();
    setTimeout(() => (self.textContent = "Copy"), 1500);
  });
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP, a page on another machine has only the old way.
    const field = element("textarea", { value: text, className: "unseen" });
    document.body.append(field);
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    return isCopied;
  }
}
