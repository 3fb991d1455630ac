import { useEffect, useState } from "react";

export const isImage = (name: string, type = "") =>
  /\.(png|jpe?g|gif|webp)$/i.test(name) || /^image\/(png|jpeg|gif|webp)$/.test(type);

export function Picture({ content, name, className }: { content?: Blob; name: string; className?: string }) {
  const [url, setUrl] = useState<string>();
  useEffect(() => {
    if (!content) return;
    // Browsers tell the kinds apart, and under this type none can run as a page.
    const made = URL.createObjectURL(new Blob([content], { type: "image/png" }));
    setUrl(made);
    return () => URL.revokeObjectURL(made);
  }, [content]);
  return url && <img className={className} src={url} alt={name} />;
}
