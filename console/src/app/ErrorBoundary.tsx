import { CircleAlert } from "lucide-react";
import { Component, type ReactNode } from "react";
import { errorMessage } from "../api";
import { Button, Empty, Page } from "../ui";

interface Props {
  /** Going to another path clears the error. */
  path: string;
  children: ReactNode;
}

/** Keeps the navigation working when a page throws, or its code cannot be fetched. */
export class ErrorBoundary extends Component<Props, { message?: string }> {
  override state: { message?: string } = {};

  static getDerivedStateFromError(error: unknown) {
    return { message: errorMessage(error) };
  }

  override componentDidUpdate(previous: Props, { message }: { message?: string }) {
    if (message && previous.path !== this.props.path) this.setState({ message: undefined });
  }

  override render() {
    if (this.state.message === undefined) return this.props.children;
    return (
      <Page title="Something went wrong">
        <Empty
          icon={CircleAlert}
          title="This page could not be shown"
          action={<Button onClick={() => location.reload()}>Reload</Button>}
        >
          <p>The connection may have dropped, or Coppice may have been upgraded meanwhile.</p>
          <code>{this.state.message}</code>
        </Empty>
      </Page>
    );
  }
}
