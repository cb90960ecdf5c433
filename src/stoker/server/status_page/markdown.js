// Markdown as elements. markdown-it parses and highlight.js colours, but no string becomes markup:
// their output is turned into a tree, whose nodes are texts or { tag, attributes, children }.

const MAX_DEPTH = 60; // emphasis can nest without limit
const MAX_COLOURED_CODE = 50_000; // characters
const MAX_COLOURED_LINE = 1000; // some grammars take quadratic time in a line
const SHORT_CODE = 2000;
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', "#x27": "'" };

const markdown = markdownit({ html: false, linkify: true, breaks: true });
markdown.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // "setup.py" is no address
markdown.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url); // any other stays text

const node = (tag, attributes = {}, children = []) => ({ tag, attributes, children });

// highlight.js writes nothing but spans with a class, and escaped text.
function colouredNodes(code, language) {
  const { value } = hljs.highlight(code, { language, ignoreIllegals: true });
  const open = [node("code")];
  for (const [, className, text] of value.matchAll(/<span class="([^"]*)">|<\/span>|([^<]+)/g)) {
    const { children } = open.at(-1);
    if (text) {
      children.push(text.replace(/&(amp|lt|gt|quot|#x27);/g, (_, name) => ENTITIES[name]));
    } else if (className === undefined) {
      open.pop();
    } else {
      const span = node("span", { class: className });
      if (open.length < MAX_DEPTH) children.push(span);
      open.push(open.length < MAX_DEPTH ? span : open.at(-1));
    }
  }
  return open[0].children;
}

function linkNode(href) {
  if (!href) return node("span");
  return node("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

function containerNode(token) {
  if (token.tag === "a") return linkNode(token.attrGet("href"));
  if (token.tag === "ol") return node("ol", { start: token.attrGet("start") ?? 1, dir: "auto" });
  if (token.tag === "table") return node("table", { tabindex: 0 }); // it may scroll
  const [, alignment] = /^text-align:(\w+)$/.exec(token.attrGet("style")) ?? [];
  if (alignment) return node(token.tag, { class: alignment });
  return node(token.tag, /^(p|ul|h\d)$/.test(token.tag) ? { dir: "auto" } : {});
}

// Changes only what differs, so that a selection, the focus and a block's scrolling last.
// The nodes describe `parent`'s children from index `from` on.
function patch(parent, before, after, from = 0) {
  let child = parent.childNodes[from];
  after.forEach((wanted, at) => {
    const had = before[at];
    if (wanted === had) {
      // nothing to do
    } else if (typeof wanted === "string" && typeof had === "string") {
      if (wanted.startsWith(had)) child.appendData(wanted.slice(had.length));
      else child.data = wanted;
    } else if (had?.tag && had.tag === wanted.tag && hasSameAttributes(had, wanted)) {
      patch(child, had.children, wanted.children);
    } else {
      const made = materialise(wanted);
      if (child) child.replaceWith(made);
      else parent.append(made);
      child = made;
    }
    child = child.nextSibling;
  });
  for (let count = before.length; count > after.length; count--) parent.lastChild.remove();
}

const hasSameAttributes = (a, b) => JSON.stringify(a.attributes) === JSON.stringify(b.attributes);

function materialise(wanted) {
  if (typeof wanted === "string") return document.createTextNode(wanted);
  const element = document.createElement(wanted.tag);
  for (const [name, value] of Object.entries(wanted.attributes)) element.setAttribute(name, value);
  // The button's label changes when it is pressed, so it is no part of the tree.
  if (wanted.tag === "button") element.textContent = "Copy";
  for (const child of wanted.children) element.append(materialise(child));
  return element;
}

// Shows a text that grows at its end.
class MarkdownView {
  source = "";
  blocks = []; // the node of each top-level block
  settled = { numBlocks: 0, length: 0 }; // the start of the text, which is not parsed again
  coloured = new Map(); // by their language and first line: code blocks that were coloured

  constructor(element) {
    this.element = element;
    element.classList.add("markdown");
    element.addEventListener("click", ({ target }) => {
      if (!target.matches(".copy")) return;
      copyFrom(target, target.closest(".code").querySelector("pre").textContent);
    });
  }

  // The last call parses all of it once more, since a link's definition may follow its use.
  render(isComplete) {
    this.isComplete = isComplete;
    if (isComplete) this.settled = { numBlocks: 0, length: 0 };
    const { numBlocks, length } = this.settled;
    const tail = this.source.slice(length);
    const tokens = markdown.parse(tail, {});
    const blocks = this.nodesOf(tokens);
    patch(this.element, this.blocks.splice(numBlocks), blocks, numBlocks);
    for (const block of blocks) this.blocks.push(block);

    // Two blocks stay open, since an unfinished line may turn out to belong to the one before it.
    const starts = tokens.filter(({ level, nesting }) => level === 0 && nesting >= 0);
    if (starts.length <= 2) return;
    const lineEnd = [...tail.matchAll(/\r\n?|\n/g)][starts.at(-2).map[0] - 1];
    this.settled = {
      numBlocks: this.blocks.length - 2,
      length: length + lineEnd.index + lineEnd[0].length,
    };
  }

  nodesOf(tokens) {
    const open = [node("div")];
    const visit = (token) => {
      const { children } = open.at(-1);
      if (token.hidden) return; // a paragraph in a tight list
      if (token.type === "inline") {
        token.children.forEach(visit);
      } else if (token.nesting < 0) {
        open.pop();
      } else if (token.nesting === 0) {
        children.push(this.leafNode(token, open));
      } else if (open.length < MAX_DEPTH) {
        open.push(containerNode(token));
        children.push(open.at(-1));
      } else {
        open.push(open.at(-1));
      }
    };
    tokens.forEach(visit);
    return open[0].children;
  }

  leafNode(token, open) {
    switch (token.type) {
      case "fence":
      case "code_block":
        return this.codeNode(token.content.replace(/\n$/, ""), token.info.trim().split(/\s/)[0]);
      case "code_inline":
        return node("code", {}, [token.content]);
      case "softbreak":
      case "hardbreak":
      case "hr":
        return node(token.tag);
      case "image": { // only a link to it, since loading it would tell its host what was said
        const isInLink = open.some(({ tag }) => tag === "a");
        const label = `[image: ${token.content || token.attrGet("src")}]`;
        return { ...linkNode(isInLink ? "" : token.attrGet("src")), children: [label] };
      }
      default:
        return token.content;
    }
  }

  codeNode(code, language) {
    const copy = node("button", { type: "button", class: "copy", "aria-label": "Copy code" });
    return node("div", { class: "code" }, [
      node("div", { class: "bar" }, [node("span", { class: "note" }, [language]), copy]),
      node("pre", { tabindex: 0 }, [node("code", {}, this.colour(code, language))]),
    ]);
  }

  // A long block is coloured again only when it has grown by an eighth, which keeps the work linear.
  colour(code, language) {
    const lines = code.split("\n");
    if (!hljs.getLanguage(language) || lines.some(({ length }) => length > MAX_COLOURED_LINE)) {
      return [code];
    }
    const key = `${language} ${lines[0]}`;
    const head = code.slice(0, MAX_COLOURED_CODE);
    let known = this.coloured.get(key);
    const mayLag = !this.isComplete && head.length > SHORT_CODE;
    const minLength = mayLag ? (head.length * 8) / 9 : head.length;
    if (!known || known.head.length < minLength || !head.startsWith(known.head)) {
      known = { head, nodes: colouredNodes(head, language) };
      if (lines.length > 1) this.coloured.set(key, known);
    }
    return [...known.nodes, code.slice(known.head.length)];
  }
}
