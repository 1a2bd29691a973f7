// Calls the admin API. URLs are relative, so the page works under any base path.

export function withQuery(path, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return search.size ? `${path}?${search}` : path;
}

export const apiURL = (path, query) => withQuery(`api/v1${path}`, query);

// A failure is an Error with the relay's hint, and its status if it answered.
export async function send(method, path, body, query) {
  let response;
  try {
    response = await fetch(apiURL(path, query), {
      method,
      headers: body && { 'Content-Type': 'application/json' },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(20_000),
    });
  } catch {
    throw Object.assign(new Error('The relay does not answer'), { hint: 'Check that it runs, and your connection.' });
  }
  if (response.status === 204) return null;
  if (response.ok) return response.json();
  const { error = `The server answered ${response.status}`, hint = '' } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error[0].toUpperCase() + error.slice(1)), { hint, status: response.status });
}

export const get = (path, query) => send('GET', path, undefined, query);

export const explain = (error) => `${error.message}. ${error.hint ?? ''}`;
