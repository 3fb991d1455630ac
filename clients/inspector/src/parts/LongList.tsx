import { ArrowDown } from "lucide-react";
import { type ReactElement, useEffectEvent, useLayoutEffect, useRef, useState } from "react";
import { Virtualizer } from "virtua";
import { Button } from "./controls";

const NEAR_END_PX = 24;

interface Props<Row> {
  label: string;
  rows: Row[];
  /** Stay at the end as rows are added, until the reader scrolls up. */
  follow?: boolean;
  className?: string;
  children: (row: Row) => ReactElement;
}

/** Draws only the rows in view, so its length costs nothing. */
export function LongList<Row>({ label, rows, follow = false, className = "", children }: Props<Row>) {
  const scroller = useRef<HTMLElement>(null);
  const following = useRef(follow);
  const lastTop = useRef(0);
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
    if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) following.current = true;
    else if (scrollTop < lastTop.current) following.current = false;
    lastTop.current = scrollTop;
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
        onScroll={follow ? (event) => onScroll(event.currentTarget) : undefined}
      >
        <div className="rows">
          <Virtualizer data={rows} scrollRef={scroller} bufferSize={600}>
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
