export interface Page<T> {
  items: T[];
  /** Null on the last page. A page may be empty and still have one. */
  next_cursor?: string | null;
  /** Only a part of the cluster answered, so items may be missing. */
  partial?: boolean;
  /** It comes from a stored disk that may lack its guest's last writes. */
  may_be_behind?: boolean;
}

/** A list that fetches its pages as it is read. Iterate it with `for await`, or call `all`. */
export class Pager<T, P extends Page<T> = Page<T>> implements AsyncIterable<T> {
  readonly #fetchPage: (cursor?: string) => Promise<P>;

  constructor(fetchPage: (cursor?: string) => Promise<P>) {
    this.#fetchPage = fetchPage;
  }

  /** Fetches one page: the first, or the one that this `next_cursor` leads to. */
  page(cursor?: string): Promise<P> {
    return this.#fetchPage(cursor);
  }

  async *pages(): AsyncGenerator<P> {
    let cursor: string | undefined;
    do {
      const page = await this.page(cursor);
      yield page;
      cursor = page.next_cursor ?? undefined;
    } while (cursor !== undefined);
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<T> {
    for await (const page of this.pages()) yield* page.items;
  }

  async all(): Promise<T[]> {
    const items = [];
    for await (const item of this) items.push(item);
    return items;
  }

  map<U>(convert: (item: T) => U): Pager<U> {
    return new Pager(async (cursor) => {
      const page = await this.page(cursor);
      return { ...page, items: page.items.map((item) => convert(item)) };
    });
  }
}
