import { Component, type ReactNode } from "react";
import { Empty } from "./controls";

/** A view that cannot be drawn says so, and leaves the rest of the page working. */
export class Contained extends Component<{ children: ReactNode }, { error?: Error }> {
  override state: { error?: Error } = {};

  static getDerivedStateFromError(error: Error) {
    return { error };
  }

  override render() {
    if (!this.state.error) return this.props.children;
    return (
      <Empty title="This view could not be drawn">
        <p>{this.state.error.message}. Reloading the page loses nothing.</p>
      </Empty>
    );
  }
}
