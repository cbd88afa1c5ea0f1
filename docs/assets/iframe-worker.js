// A page that is opened from disk may not start a worker, so the search's script runs in a hidden frame instead.
// The theme would fetch such a stand-in from another host, unless a file of this name is given.
if (location.protocol === "file:") {
  window.Worker = class extends EventTarget {
    constructor(url) {
      super();
      const frame = Object.assign(document.createElement("iframe"), { hidden: true });
      this.scope = document.body.appendChild(frame).contentWindow;
      this.scope.postMessage = (data) => this.dispatchEvent(new MessageEvent("message", { data }));
      this.loaded = new Promise((onload) => {
        const script = Object.assign(this.scope.document.createElement("script"), { src: url, onload });
        this.scope.document.head.append(script);
      });
    }

    postMessage(data) {
      this.loaded.then(() => this.scope.dispatchEvent(new MessageEvent("message", { data })));
    }
  };
}

// To the search, a leading hyphen means "without". Here it starts an option, such as --unknown.
window.Worker = class extends Worker {
  postMessage(message) {
    const isQuery = typeof message.data === "string";
    super.postMessage(isQuery ? { ...message, data: message.data.replace(/(^|\s)-+/g, "$1") } : message);
  }
};
