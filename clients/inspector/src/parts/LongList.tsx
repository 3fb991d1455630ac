import { ArrowDown } from "lucide-react";
import { type ReactElement, type Ref, useEffectEvent, useLayoutEffect, useRef, useState } from "react";
import { Virtualizer, type VirtualizerHandle } from "virtua";
import { Button } from "./controls";

const NEAR_END_PX = 24;
const BY_HAND_MS = 500;

interface Props<Row> {
  label: string;
  rows: Row[];
  /** Stay at the end as rows are added, until the reader scrolls up. */
  follow?: boolean;
  className?: string;
  handle?: Ref<VirtualizerHandle>;
  children: (row: Row) => ReactElement;
}

/** Draws only the rows in view, so its length costs nothing. */
export function LongList<Row>({ label, rows, follow = false, className = "", handle, children }: Props<Row>) {
  const scroller = useRef<HTMLElement>(null);
  const following = useRef(follow);
  const last = useRef({ top: 0, height: 0, view: 0 });
  const touched = useRef(-Infinity);
  const touch = () => {
    touched.current = performance.now();
  };
  const [away, setAway] = useState(false);

  function toEnd() {
    following.current = true;
    scroller.current?.scrollTo({ top: scroller.current.scrollHeight });
  }

  const onResize = useEffectEvent((box: HTMLElement) => (following.current ? toEnd() : onScroll(box)));
  useLayoutEffect(() => {
    const box = scroller.current;
    if (!follow || !box?.firstElementChild) return;
    const observer = new ResizeObserver(() => onResize(box));
    observer.observe(box);
    observer.observe(box.firstElementChild);
    // A row that is being opened must stay where it is.
    const hold = ({ target }: Event) => {
      if ((target as Element).closest("[aria-expanded=false], .more")) following.current = false;
    };
    box.addEventListener("click", hold);
    return () => {
      observer.disconnect();
      box.removeEventListener("click", hold);
    };
  }, [follow]);

  function onScroll({ scrollTop, scrollHeight, clientHeight }: HTMLElement) {
    // The browser scrolls up too, when a row or a request under the rows changes size.
    const { top, height, view } = last.current;
    const resized = height !== scrollHeight || view !== clientHeight;
    const byHand = performance.now() - touched.current < BY_HAND_MS;
    if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) following.current = true;
    else if (scrollTop < top && (byHand || !resized)) following.current = false;
    last.current = { top: scrollTop, height: scrollHeight, view: clientHeight };
    setAway(!following.current);
  }

  return (
    <div className="long-list">
      <section
        ref={scroller}
        className={`scroller ${className}`}
        aria-label={label}
        // biome-ignore lint/a11y/noNoninteractiveTabindex: it is scrolled by keyboard
        tabIndex={0}
        onWheel={touch}
        onTouchMove={touch}
        onKeyDown={touch}
        onPointerMove={(event) => event.buttons && touch()}
        onScroll={follow ? (event) => onScroll(event.currentTarget) : undefined}
      >
        <div className="rows">
          <Virtualizer ref={handle} data={rows} scrollRef={scroller} bufferSize={600}>
            {children}
          </Virtualizer>
        </div>
      </section>
      {away && (
        <Button className="to-end" icon={ArrowDown} onClick={toEnd}>
          Latest
        </Button>
      )}
    </div>
  );
}
